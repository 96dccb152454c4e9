"""Describes a file tree for comparison."""

import hashlib
import os
import stat
from pathlib import Path


def describe_tree(root: Path) -> dict[Path, list[object]]:
    """Directories are described by mode, owner and xattrs alone."""
    tree = {}
    for path in root.rglob("*"):
        info = path.lstat()
        names = os.listxattr(path, follow_symlinks=False)
        xattrs = {name: os.getxattr(path, name, follow_symlinks=False) for name in names}
        facts = [stat.filemode(info.st_mode), info.st_uid, info.st_gid, xattrs]
        if not stat.S_ISDIR(info.st_mode):
            facts += [info.st_nlink, int(info.st_mtime), info.st_rdev]
        if stat.S_ISLNK(info.st_mode):
            facts.append(os.readlink(path))
        elif stat.S_ISREG(info.st_mode):
            facts.append(hashlib.sha256(path.read_bytes()).hexdigest())
        tree[path.relative_to(root)] = facts
    return tree
