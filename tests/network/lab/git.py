"""Real repositories among the mocks, and a real git in the guest to use them."""

import base64
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import pytest
from harness.namespaces import shell

from .guest import Guest, marker
from .internet import Internet
from .ssh import SshServer

HOST = SshServer.host
TRANSPORTS = ("https", "ssh")
COMMIT = "git -c user.name=test -c user.email=test@example.com commit -q"
WORK = "/home/user/granted-work"


class Repository:
    """A new one, in which `main` and `agent/old` have one commit, with the name in `file`."""

    def __init__(self, internet: Internet, team: str) -> None:
        self.name = f"git/{team}/{marker()}"
        self.path = internet.folder / f"{self.name}.git"
        shell(f"""
            git init -q -b main '{self.path}.work' && cd '{self.path}.work'
            printf {self.name} >file && git add file && {COMMIT} -m first && git branch agent/old
            git clone -q --bare . '{self.path}'
        """)

    def git(self, *arguments: str) -> str:
        return subprocess.check_output(["git", "-C", self.path, *arguments], text=True)

    def refs(self) -> dict[str, str]:
        return dict(line.split()[::-1] for line in self.git("show-ref").splitlines())

    def grant(self, *push: str, **fields: Any) -> dict[str, Any]:
        return {"host": HOST, "repository": self.name, "push": push, **fields}


class Forge:
    """A host whose credential can do anything to any repository, so only the gateway refuses."""

    def __init__(self, internet: Internet, guest: Guest, transport: str, rule: Any) -> None:
        self._internet, self._guest, self._rule = internet, guest, rule
        self.transport = transport
        # The guest's work has two commits: `small`, and `large`, which overflows git's post buffer.
        self.small, self.large = guest.sh(f"""
            if ! cd {WORK}; then
                git init -q -b small {WORK} && cd {WORK}
                git config core.compression 0
                {COMMIT} --allow-empty -m small && git checkout -q -b large
                head -c 1500000 /dev/urandom >noise && git add noise && {COMMIT} -m large
            fi
            git rev-parse small large
        """).split()

    def new_repository(self, team: str = "team") -> Repository:
        return Repository(self._internet, team)

    def permit(self, *grants: Any) -> None:
        self._guest.set_policy(allow=[self._rule["host"]], inject=[self._rule], git=grants)

    def url(self, repository: Repository) -> str:
        start = {"https": f"https://{HOST}/", "ssh": f"git@{HOST}:"}[self.transport]
        return f"{start}{repository.name}.git"

    def git(self, *arguments: str) -> Any:
        return self._guest.exec("git", "-C", WORK, *arguments)

    def push(self, repository: Repository, *refspecs: str) -> Any:
        return self.git("push", self.url(repository), *refspecs)


@contextmanager
def forge_over(transport: str, internet: Internet, guest: Guest) -> Iterator[Forge]:
    if not shutil.which("git"):
        pytest.skip("git is not installed")
    with ExitStack() as cleanup:
        if transport == "ssh":
            rule = cleanup.enter_context(SshServer(internet)).rule(guest)
        else:
            guest.set_secret("git", password := marker())
            credential = base64.b64encode(f"robot:{password}".encode()).decode()
            internet.pages.git_authorization = f"Basic {credential}"
            rule = {"host": HOST, "basic": {"user": "robot", "secret": "git"}}
        yield Forge(internet, guest, transport, rule)


def assert_succeeded(result: Any) -> None:
    assert result["exit_code"] == 0, result


def assert_refused(result: Any, *messages: str) -> None:
    """The command failed, and printed these messages of the gateway's."""
    assert result["exit_code"] != 0, result
    assert all(message in result["stderr"] for message in messages), result
