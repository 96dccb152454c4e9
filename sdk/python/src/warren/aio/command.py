"""A command that has been started."""

import codecs
import json
from base64 import b64decode, b64encode
from collections.abc import AsyncGenerator, Callable
from typing import Any, cast

from .. import types
from ..errors import ApiError, Interrupted, Unreachable
from ..output import Chunk, Result
from .runtime import closing, sleep
from .transport import Patience, Transport, route

INPUT_BYTES = 1 << 20
# Of each stream. A guest may write without end.
KEPT_BYTES = 64 << 20
# Several of the server's heartbeats.
SILENCE_S = 60


class Command:
    """It runs whether or not anyone reads its output."""

    def __init__(
        self,
        transport: Transport,
        sandbox: str,
        id: str,
        started: types.StartedCommand | None = None,
        step: int | None = None,
    ) -> None:
        self.id, self.step = id, step
        self.exit: types.Exit | None = None
        """Set once `output` has come to its end."""
        self.missed_bytes = 0
        """Output that the guest no longer had when it was asked for."""
        self._transport, self._sandbox = transport, sandbox
        self._path = sandbox + route("commands", id)
        self._attach = started["attach"] if started else None
        self._notice = started.get("notice") if started else None

    async def info(self) -> types.Command:
        return cast(types.Command, await self._transport.call("GET", self._path))

    async def send(self, data: str | bytes = b"", *, close: bool = False) -> None:
        """Writes to its input, which `open_stdin` or `pty` must have kept open."""
        data = data.encode() if isinstance(data, str) else data
        for start in range(0, len(data) or 1, INPUT_BYTES):
            end = start + INPUT_BYTES
            body = {
                "data": b64encode(data[start:end]).decode(),
                "close": close and end >= len(data),
            }
            await self._transport.call("POST", f"{self._path}/stdin", json=body)

    async def kill(self, signal: types.Signal = "KILL") -> None:
        await self._transport.call("POST", f"{self._path}/signal", json={"signal": signal})

    async def resize(self, cols: int, rows: int) -> None:
        size = {"cols": cols, "rows": rows}
        await self._transport.call("POST", f"{self._path}/resize", json=size)

    async def wait(
        self, *, on_output: Callable[[Chunk], object] | None = None, kept_bytes: int = KEPT_BYTES
    ) -> Result:
        """Gathers its output, as far as the first `kept_bytes` of each stream."""
        kept, truncated = {"stdout": bytearray(), "stderr": bytearray()}, False
        async with closing(self.output()) as chunks:
            async for chunk in chunks:
                room = kept_bytes - len(kept[chunk.stream])
                kept[chunk.stream] += chunk.data[:room]
                truncated |= len(chunk.data) > room
                if on_output:
                    on_output(chunk)
        exit = cast(types.Exit, self.exit)
        return Result(
            exit_code=exit["exit_code"],
            stdout=kept["stdout"].decode(errors="replace"),
            stderr=kept["stderr"].decode(errors="replace"),
            timed_out=exit["timed_out"],
            out_of_memory=exit["out_of_memory"],
            truncated=truncated or self.missed_bytes > 0,
            step=self.step,
            notice=self._notice,
        )

    async def output(self, offset: int = 0) -> AsyncGenerator[Chunk, None]:
        """Its output, as it comes. It goes on after a broken connection or a server's restart."""
        decoder = codecs.getincrementaldecoder("utf-8")
        decoders = {"stdout": decoder("replace"), "stderr": decoder("replace")}
        patience = Patience(self._transport.retry_s)
        while True:
            try:
                async with closing(self._events(offset)) as events:
                    async for name, data, offset in events:  # noqa: B020
                        patience.reset()
                        if name == "stdout" or name == "stderr":
                            content = b64decode(data["data"])
                            text = decoders[name].decode(content)
                            yield Chunk(cast(Any, name), content, text, offset)
                        elif name == "gap":
                            self.missed_bytes += data["bytes"]
                        elif name == "exit":
                            self.exit = data
                            return
                        elif name == "interrupted":
                            await self._wake(data["reason"])
                raise Unreachable("the command's output broke off")
            except (ApiError, Unreachable) as error:
                await patience.after(error)

    async def _events(self, offset: int) -> AsyncGenerator[tuple[str, Any, int], None]:
        """One connection's events, each with the offset after it. A heartbeat has no name."""
        # A token lasts only minutes, so each is used once.
        attach = self._attach or await self._transport.call("POST", f"{self._path}/attach")
        self._attach = None
        headers = {"Authorization": f"Bearer {attach['token']}", "Last-Event-ID": str(offset)}
        http = self._transport.http
        request = http.build_request("GET", attach["url"], headers=headers, timeout=SILENCE_S)
        async with self._transport.open(request) as response:
            fields: dict[str, str] = {}
            async for line in response.aiter_lines():
                if line:
                    name, _, value = line.partition(":")
                    fields[name] = value.removeprefix(" ")
                else:
                    offset = int(fields.get("id", offset))
                    yield fields.get("event", ""), json.loads(fields.get("data", "{}")), offset
                    fields = {}

    async def _wake(self, reason: types.Interruption) -> None:
        """Resumes a sandbox that the host paused to make room. Anything else ends the output."""
        while reason == "paused":
            sandbox: types.Sandbox = await self._transport.call("GET", self._sandbox)
            if sandbox["state"] == "pausing":
                await sleep(0.1)
            elif sandbox["state"] != "paused":
                return
            elif sandbox.get("reason") and sandbox["auto_resume"] and not sandbox["timeout_s"]:
                await self._transport.operate(
                    "POST", f"{self._sandbox}/resume", json={"queue_s": 600}
                )
                return
            else:
                break
        detail = f"the sandbox was {reason.replace('_', ' ')} before the command ended"
        raise Interrupted(
            {"code": "interrupted", "detail": detail, "retryable": True, "status": 409, "title": ""}
        )
