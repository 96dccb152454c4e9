"""Runs a script with another folder as its root, as on a host of another kind."""

import subprocess
from pathlib import Path

from .environment import patience
from .server import Server

ENTER = """
mount --bind "$1" "$1"
cd "$1"
for shared in dev proc sys "${2#/}"; do
    mkdir -p "$shared"
    mount --rbind "/$shared" "$shared"
done
ip link show up lo | grep -q lo || ip link set lo up
mkdir -p old
pivot_root . old
hash -r
umount -l /old
shift 2
exec /bin/sh -ec "$@"
"""
PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def run_in(root: Path, server: Server, script: str, *, network: bool) -> str:
    """Returns what it printed. The server's home is shared, and the root must have `umount`."""
    unshare = ["unshare", "--mount", *([] if network else ["--net"])]
    environment = server.environment(PATH=PATH)
    if not network:
        # These would name this host's certificates, which the root lacks.
        environment = {k: v for k, v in environment.items() if not k.startswith("SSL_CERT_")}
    done = subprocess.run(
        # Without its last word, the command line marks processes for the server to clean up.
        [
            *server.command_line()[:-1],
            *unshare,
            "sh",
            "-ec",
            ENTER,
            "sh",
            root,
            server.home,
            script,
        ],
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=patience(900),
    )
    assert done.returncode == 0, f"{done.stdout}\n{done.stderr}\n{server.log_tail()}"
    return done.stdout
