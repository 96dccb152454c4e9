"""A thin client. Objects are the API's own JSON, and every error is raised as `Refused`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import httpx
import pytest

from .commands import Command
from .environment import patience, wait_until

# Each other size costs a boot.
MEMORY_MIB = 512

BUILT_IN = ("base", "code-interpreter-v1", "desktop", "docker", "e2b-base")


class Refused(Exception):
    """A problem document, from a reply or from a failed operation."""

    def __init__(self, problem: dict[str, Any], response: httpx.Response) -> None:
        super().__init__(f"{problem['code']}: {problem['detail']}")
        self.code: str = problem["code"]
        self.detail: str = problem["detail"]
        self.retryable: bool = problem["retryable"]
        self.response = response


@contextmanager
def refused(*codes: str) -> Iterator["pytest.ExceptionInfo[Refused]"]:
    """The block must be refused with one of these codes."""
    with pytest.raises(Refused) as caught:
        yield caught
    assert caught.value.code in codes, str(caught.value)


def _checked(response: httpx.Response) -> httpx.Response:
    if response.status_code >= 400:
        response.read()
        raise Refused(response.json(), response)
    return response


class Api:
    """The server as one key sees it. `http` is there for tests of the replies themselves."""

    def __init__(self, url: str, key: str) -> None:
        self.url = url
        self.key = key
        self.project: str | None = None
        self.http = httpx.Client(
            base_url=url,
            headers={"Authorization": f"Bearer {key}"},
            timeout=patience(150),
            # No connection is kept, so none is stale after a restart of the server.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            # Loading the system's certificates is slow, and this speaks plain HTTP to loopback.
            verify=False,
            trust_env=False,
        )

    def request(self, method: str, path: str, **arguments: Any) -> httpx.Response:
        return _checked(self.http.request(method, path, **arguments))

    @contextmanager
    def stream(self, path: str, **arguments: Any) -> Iterator[httpx.Response]:
        with self.http.stream("GET", path, **arguments) as response:
            yield _checked(response)

    def get(self, route: str, /, **query: Any) -> Any:
        return self.request("GET", route, params=query).json()

    def post(self, route: str, /, **body: Any) -> Any:
        response = self.request("POST", route, json=body)
        return response.json() if response.content else None

    def patch(self, route: str, /, **body: Any) -> Any:
        return self.request("PATCH", route, json=body).json()

    def delete(self, route: str, /, **query: Any) -> None:
        self.request("DELETE", route, params=query)

    def items(self, route: str, /, **query: Any) -> list[Any]:
        """Every page of a list."""
        page = self.get(route, **query)
        items = page["items"]
        while page["next_cursor"]:
            page = self.get(route, **query, cursor=page["next_cursor"])
            items += page["items"]
        return items

    def operate(self, method: str, path: str, **arguments: Any) -> Any:
        """Sees an operation through, and returns its result."""
        return self._result(self.request(method, path, headers=self._waiting(), **arguments))

    def finish(self, operation: dict[str, Any]) -> Any:
        """The result of an operation that was begun without waiting."""
        path = f"/v1/operations/{operation['id']}"
        return self._result(self.request("GET", path, headers=self._waiting()))

    @staticmethod
    def _waiting() -> dict[str, str]:
        return {"Prefer": f"wait={patience(140):.0f}"}

    @staticmethod
    def _result(response: httpx.Response) -> Any:
        operation = response.json()
        if operation["state"] == "failed":
            raise Refused(operation["error"], response)
        assert operation["state"] == "succeeded", f"the operation is stuck: {operation}"
        return operation["result"]

    def create(self, **options: Any) -> "Sandbox":
        if "checkpoint" not in options:
            options.setdefault("memory_mib", MEMORY_MIB)
        return Sandbox(self, self.operate("POST", "/v1/sandboxes", json=options)["id"])

    def build(self, name: str, **request: Any) -> Any:
        """Returns the template, however long its build takes."""
        if "checkpoint" not in request:
            request["memory_mib"] = MEMORY_MIB
        operation = self.post("/v1/templates", name=name, **request)
        while operation["state"] in ("pending", "running"):
            path = f"/v1/operations/{operation['id']}"
            operation = self.request("GET", path, headers=self._waiting()).json()
        return self.finish(operation)

    def sandboxes(self, **query: Any) -> list["Sandbox"]:
        return [Sandbox(self, item["id"]) for item in self.items("/v1/sandboxes", **query)]

    def delete_everything(self) -> None:
        """The project's sandboxes, checkpoints, templates and volumes."""
        for sandbox in self.sandboxes():
            try:
                sandbox.delete(purge=True)
            except Refused as refusal:
                # A deadline may have deleted it first.
                if refusal.code != "sandbox_not_found":
                    raise
        for checkpoint in self.items("/v1/checkpoints"):
            self.delete(f"/v1/checkpoints/{checkpoint['id']}")
        for version in {
            it["id"] for it in self.items("/v1/templates") if it["name"] not in BUILT_IN
        }:
            self.delete(f"/v1/templates/{version}")
        self.delete("/v1/templates/builds/cache")
        for volume in self.items("/v1/volumes"):
            self.delete(f"/v1/volumes/{volume['id']}")


class Sandbox:
    def __init__(self, api: Api, id: str) -> None:
        self.api = api
        self.id = id
        self.path = f"/v1/sandboxes/{id}"

    def __repr__(self) -> str:
        return f"Sandbox({self.id})"

    def info(self) -> Any:
        return self.api.get(self.path)

    def update(self, **options: Any) -> Any:
        return self.api.patch(self.path, **options)

    def wait_for(self, **fields: Any) -> Any:
        """Returns the sandbox once its fields have these values."""

        def matching() -> Any:
            info = self.info()
            return info if fields.items() <= info.items() else None

        return wait_until(matching, f"{self.id} has {fields}")

    def exists(self) -> bool:
        return self.api.http.get(self.path).status_code != 404

    def metrics(self) -> Any:
        return self.api.get(f"{self.path}/metrics")

    def exec(self, *cmd: str, **options: Any) -> Any:
        return self.api.post(f"{self.path}/exec", cmd=cmd, **options)

    def run(self, *cmd: str, **options: Any) -> str:
        """The output of a command that must succeed, without its last newline."""
        result = self.exec(*cmd, **options)
        assert result["exit_code"] == 0, f"{cmd} failed: {result}"
        return result["stdout"].removesuffix("\n")

    def sh(self, script: str, **options: Any) -> str:
        return self.run("sh", "-ec", script, **options)

    def start(self, *cmd: str, **options: Any) -> Command:
        return Command(self, self.api.post(f"{self.path}/commands", cmd=cmd, **options))

    def command(self, id: str) -> Command:
        """One that has been started already, with a new token."""
        return Command(
            self, {"id": id, "attach": self.api.post(f"{self.path}/commands/{id}/attach")}
        )

    def read(self, path: str, **query: Any) -> bytes:
        return self.api.request("GET", f"{self.path}/files", params={"path": path, **query}).content

    def write(self, path: str, content: Any, **query: Any) -> Any:
        query["path"] = path
        return self.api.request("PUT", f"{self.path}/files", params=query, content=content).json()

    def remove(self, path: str, **query: Any) -> None:
        self.api.delete(f"{self.path}/files", path=path, **query)

    def stat(self, path: str, **query: Any) -> Any:
        return self.api.get(f"{self.path}/files/stat", path=path, **query)

    def names_in(self, path: str, **query: Any) -> list[str]:
        entries = self.api.items(f"{self.path}/files/list", path=path, **query)
        return [entry["name"] for entry in entries]

    def pause(self, **body: Any) -> Any:
        return self.api.operate("POST", f"{self.path}/pause", json=body)

    def resume(self, **body: Any) -> Any:
        return self.api.operate("POST", f"{self.path}/resume", json=body)

    def checkpoint(self, **body: Any) -> Any:
        return self.api.operate("POST", f"{self.path}/checkpoints", json=body)

    def checkpoints(self) -> list[Any]:
        return self.api.items(f"{self.path}/checkpoints")

    def rollback(self, checkpoint: str, **body: Any) -> Any:
        body["checkpoint"] = checkpoint
        return self.api.operate("POST", f"{self.path}/rollback", json=body)

    def steps(self, **query: Any) -> list[Any]:
        return self.api.items(f"{self.path}/steps", **query)

    def step(self, n: int) -> Any:
        return self.api.get(f"{self.path}/steps/{n}")

    def undo(self, **body: Any) -> Any:
        return self.api.operate("POST", f"{self.path}/undo", json=body)

    def promote(self, fork: "Sandbox") -> Any:
        return self.api.operate("POST", f"{self.path}/promote", json={"from": fork.id})

    def diff(self, **query: Any) -> Any:
        return self.api.get(f"{self.path}/diff", **query)

    def patch(self, **query: Any) -> bytes:
        query["format"] = "patch"
        return self.api.request("GET", f"{self.path}/diff", params=query).content

    def fork(self, **body: Any) -> list["Sandbox"]:
        forked = self.api.operate("POST", f"{self.path}/fork", json=body)
        return [Sandbox(self.api, copy["id"]) for copy in forked["sandboxes"]]

    def delete(self, **query: Any) -> None:
        self.api.operate("DELETE", self.path, params=query)
