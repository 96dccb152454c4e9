"""A started command, and its stream of server-sent events."""

import base64
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .api import Sandbox


@dataclass
class Event:
    name: str
    data: dict[str, Any]
    id: str | None

    @property
    def output(self) -> bytes:
        return base64.b64decode(self.data["data"]) if self.name in ("stdout", "stderr") else b""


@dataclass
class Output:
    """The sum of a stream that has ended."""

    stdout: bytes
    stderr: bytes
    gap_bytes: int
    last: Event

    @classmethod
    def of(cls, stream: Iterable[Event]) -> "Output":
        events = list(stream)
        assert events and events[-1].name in ("exit", "interrupted"), "the stream was cut off"
        return cls(
            stdout=b"".join(event.output for event in events if event.name == "stdout"),
            stderr=b"".join(event.output for event in events if event.name == "stderr"),
            gap_bytes=sum(event.data["bytes"] for event in events if event.name == "gap"),
            last=events[-1],
        )


def parse_events(chunks: Iterable[bytes]) -> Iterator[Event]:
    unread = b""
    for chunk in chunks:
        *blocks, unread = (unread + chunk).split(b"\n\n")
        for block in blocks:
            lines = (line.partition(":") for line in block.decode().split("\n"))
            fields = {name: value.removeprefix(" ") for name, _, value in lines}
            if "event" in fields:
                yield Event(fields["event"], json.loads(fields["data"]), fields.get("id"))


class Command:
    def __init__(self, sandbox: "Sandbox", started: dict[str, Any]) -> None:
        self.api = sandbox.api
        self.id: str = started["id"]
        self.attach: dict[str, str] = started["attach"]
        self.path = f"{sandbox.path}/commands/{self.id}"

    def info(self) -> Any:
        return self.api.get(self.path)

    def send(self, data: bytes = b"", close: bool = False) -> None:
        self.api.post(f"{self.path}/stdin", data=base64.b64encode(data).decode(), close=close)

    def signal(self, signal: str | int) -> None:
        self.api.post(f"{self.path}/signal", signal=signal)

    @contextmanager
    def events(self, after: str | None = None) -> Iterator[Iterator[Event]]:
        """Attaches with the command's token. Nothing is read until the iterator is."""
        headers = {"Authorization": f"Bearer {self.attach['token']}"}
        if after is not None:
            headers["Last-Event-ID"] = after
        with self.api.stream(self.attach["url"], headers=headers) as response:
            yield parse_events(response.iter_bytes())

    def output(self, after: str | None = None) -> Output:
        with self.events(after) as events:
            return Output.of(events)

    def wait_for_output(self, text: bytes) -> bytes:
        """Returns the output up to the event that completes `text`."""
        seen = b""
        with self.events() as events:
            for event in events:
                seen += event.output
                if text in seen:
                    return seen
        raise AssertionError(f"the command ended without writing {text!r}: {seen[-2000:]!r}")
