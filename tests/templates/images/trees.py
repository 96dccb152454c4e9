"""Describes a file tree for comparison."""

import hashlib
import os
import stat
from pathlib import Path


def describe_tree(root: Path, except_under: set[str]) -> list[str]:
    """A line for each path. Directories are described by mode, owner and xattrs alone."""
    lines = []
    for path in sorted(root.rglob("*")):
        if any(path.is_relative_to(root / excepted) for excepted in except_under):
            continue
        info = path.lstat()
        names = sorted(os.listxattr(path, follow_symlinks=False))
        xattrs = [(name, os.getxattr(path, name, follow_symlinks=False)) for name in names]
        facts = [
            str(path.relative_to(root)),
            stat.filemode(info.st_mode),
            info.st_uid,
            info.st_gid,
            xattrs,
        ]
        if not stat.S_ISDIR(info.st_mode):
            facts += [info.st_nlink, int(info.st_mtime), info.st_rdev]
        if stat.S_ISLNK(info.st_mode):
            facts.append(os.readlink(path))
        elif stat.S_ISREG(info.st_mode):
            facts.append(hashlib.sha256(path.read_bytes()).hexdigest())
        lines.append(repr(facts))
    return lines
