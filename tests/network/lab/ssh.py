"""A real OpenSSH server among the mocks. It permits all that the gateway is meant to refuse."""

import base64
import shutil
import socket
import subprocess
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pytest

from .guest import Guest, marker
from .internet import Internet

# The users that sshd needs exist only in its own mount namespace.
START = """
    mount --bind passwd /etc/passwd
    mount -t tmpfs tmpfs /run
    mkdir -m 755 /run/sshd
    exec "$0" -f "$PWD/sshd_config" -E "$PWD/log" "$@"
"""


class Key:
    def __init__(self, folder: Path, kind: str = "ed25519", *options: str) -> None:
        self.path = folder / marker()
        command = ["ssh-keygen", "-q", "-t", kind, "-N", "", "-C", "", "-f", self.path, *options]
        subprocess.run(command, check=True)
        self.private = self.path.read_text()
        self.public = self.path.with_suffix(".pub").read_text().strip()

    @property
    def seed(self) -> bytes:
        """The secret part of an Ed25519 key. Its file has it before the last public part."""
        public = base64.b64decode(self.public.split()[1])[-32:]
        whole = base64.b64decode("".join(self.private.splitlines()[1:-1]))
        return whole[: whole.rindex(public)][-32:]


class SshServer(ExitStack):
    """Serves port 22 during a `with` block. Its one user, `git`, is at home in the lab's folder."""

    host = "git.example.com"
    address = f"{host}:22"

    @staticmethod
    def is_installed() -> bool:
        return all(map(shutil.which, ["sshd", "ssh-keygen"]))

    def __init__(self, internet: Internet) -> None:
        super().__init__()
        if not self.is_installed():
            pytest.skip("OpenSSH's sshd is not installed")
        self._internet = internet
        self.folder = internet.folder / marker()
        self.folder.mkdir()
        self.host_keys = {kind: Key(self.folder, kind) for kind in ("ed25519", "ecdsa")}
        self.key = self.new_key()
        (self.folder / "passwd").write_text(
            f"git:*:0:0::{internet.folder}:/bin/sh\nsshd:*:65534:65534::/run/sshd:/bin/false\n"
        )
        settings = [
            *(f"HostKey {key.path}" for key in self.host_keys.values()),
            f"AuthorizedKeysFile {self.folder}/authorized_keys",
            "AuthenticationMethods publickey",
            "PermitRootLogin yes",
            "StrictModes no",
            "AcceptEnv GIT_PROTOCOL",
            "Subsystem sftp internal-sftp",
            "LogLevel DEBUG1",
        ]
        (self.folder / "sshd_config").write_text("\n".join([*settings, ""]))
        self._command = ["unshare", "--mount", "sh", "-ec", START, shutil.which("sshd")]

    def __enter__(self) -> "SshServer":
        checked = subprocess.run([*self._command, "-t"], cwd=self.folder)
        assert checked.returncode == 0, self.log()
        self._sessions = self.enter_context(ExitStack())
        self.enter_context(self._internet.listening(22, self._accept))
        return self

    def _accept(self, listener: socket.socket) -> None:
        with listener.accept()[0] as peer:
            streams = {"stdin": peer, "stdout": peer, "stderr": subprocess.DEVNULL}
            session = subprocess.Popen([*self._command, "-i"], cwd=self.folder, **streams)
        self._sessions.callback(session.wait)
        self._sessions.callback(session.kill)

    def new_key(self, kind: str = "ed25519", *options: str) -> Key:
        """One that the server accepts."""
        key = Key(self.folder, kind, *options)
        with (self.folder / "authorized_keys").open("a") as authorized:
            print(key.public, file=authorized)
        return key

    def rule(self, guest: Guest, key: Key | None = None, pinned: Key | None = None) -> Any:
        """Sets a secret, and returns the `inject` rule that logs in with it."""
        guest.set_secret("ssh", (key or self.key).private)
        host_key = (pinned or self.host_keys["ed25519"]).public
        return {"host": self.address, "ssh": {"user": "git", "secret": "ssh", "host_key": host_key}}

    def log(self) -> str:
        """It tells of each attempt to log in, and of each request."""
        return (self.folder / "log").read_text()

    def clear_log(self) -> None:
        (self.folder / "log").write_text("")
