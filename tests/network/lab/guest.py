"""A sandbox in which programs/probe.py runs as root, and does what the test tells it."""

import json
import secrets
from pathlib import Path
from typing import Any

from harness import Sandbox, patience

from ..programs import probe

PROGRAMS = Path(probe.__file__).parent


def marker() -> str:
    """A text that is nowhere yet, and that fits in a path or a host name."""
    return f"m{secrets.token_hex(8)}"


class Guest(Sandbox):
    def __init__(self, sandbox: Sandbox) -> None:
        super().__init__(sandbox.api, sandbox.id)

    def start_probe(self) -> "Guest":
        source = (PROGRAMS / "probe.py").read_text()
        started = self.start("python3", "-c", source, str(patience(20)), user="root")
        started.wait_for_output(b"ready")
        return self

    def probe(self, action: str, *arguments: Any, **options: Any) -> Any:
        """Calls one of the probe's functions. A network error comes back as `error: ...`."""
        script = f'printf "%s\\n" "$1" >{probe.QUESTIONS}; cat {probe.ANSWERS}'
        question = json.dumps([action, arguments, options])
        answer = json.loads(self.run("sh", "-ec", script, "-", question, user="root"))
        assert "bug" not in answer, answer["bug"]
        return answer["result"]

    def get(self, host: str, path: str = "/", **options: Any) -> str:
        """The reply to one HTTPS request, head and body."""
        return self.probe("request", host, path, **options)

    def set_policy(self, **policy: Any) -> Any:
        return self.api.request("PUT", f"{self.path}/network", json=policy).json()

    def allow(self, *entries: str) -> None:
        self.set_policy(allow=entries)

    def policy(self) -> Any:
        return self.api.get(f"{self.path}/network")

    def set_secret(self, name: str, value: str, **fields: Any) -> Any:
        body = {"value": value, **fields}
        return self.api.request("PUT", f"/v1/secrets/{name}", json=body).json()

    def decisions(self, **fields: Any) -> list[Any]:
        """Those in the log whose fields have these values."""
        found, query = [], {}
        while (page := self.api.get(f"{self.path}/network/log", **query))["items"]:
            found += [item for item in page["items"] if fields.items() <= item.items()]
            query = {"cursor": page["next_cursor"]}
        return found

    def expose(self, port: int, **fields: Any) -> Any:
        return self.api.post(f"{self.path}/ports", port=port, **fields)

    def serve(self, port: int) -> Any:
        """Starts programs/guest_site.py, and returns its command."""
        command = self.start("python3", "-c", (PROGRAMS / "guest_site.py").read_text(), str(port))
        command.wait_for_output(b"ready")
        return command


def bearer(host: str, secret: str = "token", **fields: Any) -> dict[str, Any]:
    """An `inject` rule."""
    return {"host": host, "value": f"Bearer ${{secret:{secret}}}", **fields}
