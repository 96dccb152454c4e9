"""Gives a guest Python libraries that `base` lacks, from the host's package mirror."""

import io
import sys
import tarfile
from pathlib import Path

from .guest import Guest
from .internet import Internet


def install(internet: Internet, guest: Guest, name: str) -> str:
    """Copies in what NAME-requirements.txt lists, and returns the folder for PYTHONPATH."""
    folder, destination = internet.folder / name, f"/home/user/{name}-libraries"
    version = guest.run("python3", "--version").split()[1]
    internet.on_real_host(
        *(sys.executable, "-m", "pip", "install", "--quiet", "--root-user-action=ignore"),
        *("--no-deps", "--only-binary=:all:", f"--target={folder}"),
        *(f"--python-version={version}", "--platform=manylinux2014_x86_64"),
        f"--requirement={Path(__file__).with_name(f'{name}-requirements.txt')}",
    )
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as packing:
        packing.add(folder, ".")
    route = f"{guest.path}/files/archive"
    guest.api.request("PUT", route, params={"path": destination}, content=archive.getvalue())
    return destination
