"""A sandbox."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Literal, Self, TypedDict, Unpack, cast

from .. import errors, types
from ..content import StrPath, guest_path
from ..output import Chunk, Result
from .command import KEPT_BYTES, Command
from .files import Files
from .network import Network, Ports
from .runtime import alongside, uncancelled
from .transport import Transport, route

if TYPE_CHECKING:
    from .client import Client

# More input than this is sent in pieces, beside the reading of the output.
INLINE_INPUT = 64 << 10


class CommandOptions(TypedDict, total=False):
    cwd: StrPath | None
    env: Mapping[str, str] | None
    user: str | None
    timeout_s: float | None


class Comparison(TypedDict, total=False):
    """What to compare: one `step`, or a state with a later one. By default that is the present."""

    step: int
    before: int
    """The state before this step."""
    since: str
    """A checkpoint."""
    to: str
    path: str
    exclude: Sequence[str]


class Sandbox:
    """Leaving a `with` block deletes it, with the forks and the unnamed checkpoints that were made
    through this object. `keep` spares a sandbox, and a name spares a checkpoint."""

    def __init__(self, transport: Transport, id: str, *, owns_transport: bool = False) -> None:
        self.id = id
        self._transport, self._path = transport, route("sandboxes", id)
        self._owns_transport, self._is_kept = owns_transport, False
        self._forks: dict[str, Sandbox] = {}
        self._siblings: dict[str, Sandbox] = {}
        self._unnamed_checkpoints: list[str] = []
        self.files = Files(transport, self._path)
        self.network = Network(transport, self._path)
        self.ports = Ports(transport, self._path)

    def __repr__(self) -> str:
        return f"Sandbox({self.id!r})"

    @classmethod
    async def create(
        cls, *, client: "Client | None" = None, **options: Unpack[types.CreateSandbox]
    ) -> Self:
        """Returns once it is running. It has no network but what `network` allows."""
        transport = client.transport if client else Transport()

        async def undo(operation: Any) -> None:
            await cls(transport, operation["sandbox_id"]).delete()

        async with transport.undoing(route("sandboxes"), options, undo) as once:
            created = await transport.operate("POST", route("sandboxes"), once, json=options)
        return cls(transport, created["id"], owns_transport=not client)

    @classmethod
    async def get(cls, id_or_name: str, *, client: "Client | None" = None) -> Self:
        """One that exists. A `with` block does not delete it."""
        transport = client.transport if client else Transport()
        found = await transport.call("GET", route("sandboxes", id_or_name))
        return cls(transport, found["id"], owns_transport=not client).keep()

    def keep(self) -> Self:
        """Lets it outlast its `with` block, and its parent's."""
        self._is_kept = True
        return self

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        with uncancelled():
            was_kept = await self._clean_up()
            if self._owns_transport and not was_kept:
                await self._transport.close()

    async def _clean_up(self) -> bool:
        """Returns whether any sandbox was kept."""
        kept, failure = [], None
        for fork in list(self._forks.values()):
            try:
                kept.append(await fork._clean_up())
            except errors.WarrenError as error:
                failure = error
        if not self._is_kept:
            await self.delete()
        if failure:
            raise failure
        if self._is_kept or any(kept):
            return True
        for checkpoint in self._unnamed_checkpoints:
            with suppress(errors.CheckpointNotFound, errors.InUse):
                await self._transport.call("DELETE", route("checkpoints", checkpoint))
        return False

    async def delete(self, *, purge: bool = False) -> None:
        """`purge` deletes its explicit checkpoints too. It may have been deleted already."""
        with suppress(errors.SandboxNotFound):
            await self._transport.operate("DELETE", self._path, query={"purge": purge})
        if not self._forks and not self._unnamed_checkpoints:
            self._siblings.pop(self.id, None)

    async def info(self) -> types.Sandbox:
        return cast(types.Sandbox, await self._transport.call("GET", self._path))

    async def update(self, **options: Unpack[types.Options]) -> types.Sandbox:
        return cast(types.Sandbox, await self._transport.call("PATCH", self._path, json=options))

    async def metrics(self) -> types.SandboxMetrics:
        measured = await self._transport.call("GET", f"{self._path}/metrics")
        return cast(types.SandboxMetrics, measured)

    async def run(
        self,
        command: str | Sequence[StrPath],
        *,
        stdin: str | bytes | None = None,
        on_output: Callable[[Chunk], object] | None = None,
        kept_bytes: int = KEPT_BYTES,
        **options: Unpack[CommandOptions],
    ) -> Result:
        """Runs a line of `sh`, or a list that no shell reads. Giving up on it kills it."""
        is_inline = stdin is None or (isinstance(stdin, str) and len(stdin) <= INLINE_INPUT)
        input: dict[str, Any] = {"stdin": stdin} if is_inline else {"open_stdin": True}
        running = await self._start(command, {**options, **input, "lossless": True})

        async def feed() -> None:
            try:
                await running.send(stdin or b"", close=True)
            except errors.CommandConflict:
                # A command need not read all its input.
                pass
            except errors.WarrenError:
                # It would wait for the rest for ever.
                with suppress(errors.WarrenError):
                    await running.kill()
                raise

        async def wait() -> Result:
            return await running.wait(on_output=on_output, kept_bytes=kept_bytes)

        try:
            return await wait() if is_inline else await alongside(feed, wait)
        except (errors.Interrupted, errors.Unreachable):
            raise
        except BaseException:
            with uncancelled(), suppress(errors.WarrenError):
                await running.kill()
            raise

    async def start(
        self,
        command: str | Sequence[StrPath],
        *,
        open_stdin: bool = False,
        pty: types.Pty | None = None,
        lossless: bool = False,
        **options: Unpack[CommandOptions],
    ) -> Command:
        """Returns at once. With `lossless`, a command whose output is not read is slowed."""
        how = {"open_stdin": open_stdin or None, "pty": pty, "lossless": lossless}
        return await self._start(command, {**options, **how})

    async def _start(self, command: str | Sequence[StrPath], options: dict[str, Any]) -> Command:
        words = ["/bin/sh", "-c", command] if isinstance(command, str) else command
        cmd, cwd = [guest_path(word) for word in words], options.get("cwd")
        body = {
            **options,
            "cmd": cmd,
            "cwd": cwd and guest_path(cwd),
            "env": dict(options.get("env") or {}),
        }
        path = f"{self._path}/commands"
        async with self._transport.undoing(
            path, body, lambda it: self.command(it["id"]).kill()
        ) as once:
            reply = await self._transport.send("POST", path, json=body, headers=once)
        started, step = reply.json(), reply.headers.get("Warren-Step")
        step = int(step) if step else None
        return Command(self._transport, self._path, started["id"], started, step)

    def command(self, id: str) -> Command:
        """One that was started earlier, perhaps in the sandbox that this is a fork of."""
        return Command(self._transport, self._path, id)

    async def commands(self) -> list[types.Command]:
        return await self._transport.items(f"{self._path}/commands")

    async def run_code(
        self,
        code: str,
        *,
        language: str | None = None,
        env: Mapping[str, str] | None = None,
        timeout_s: int | None = None,
    ) -> types.CodeResult:
        """In a sandbox from `code-interpreter-v1`. Variables last between calls."""
        body = {"code": code, "language": language, "env": dict(env or {}), "timeout_s": timeout_s}
        result = await self._transport.call("POST", f"{self._path}/code", json=body)
        return cast(types.CodeResult, result)

    async def screenshot(self, format: Literal["png", "jpeg"] = "png") -> bytes:
        """In a sandbox from `desktop`."""
        place, query = f"{self._path}/screen", {"format": format}
        return (await self._transport.send("GET", place, query=query)).content

    async def _operate(self, verb: str, body: Mapping[str, object]) -> Any:
        return await self._transport.operate("POST", f"{self._path}/{verb}", json=body)

    async def pause(self, *, memory: bool = True) -> types.Sandbox:
        return cast(types.Sandbox, await self._operate("pause", {"memory": memory}))

    async def resume(self, **options: Unpack[types.ResumeSandbox]) -> types.Sandbox:
        return cast(types.Sandbox, await self._operate("resume", options))

    async def checkpoint(self, **options: Unpack[types.CreateCheckpoint]) -> str:
        """Saves its files and memory, and returns the checkpoint's id."""
        id: str = (await self._operate("checkpoints", options))["id"]
        if not options.get("name"):
            self._unnamed_checkpoints.append(id)
        return id

    async def checkpoints(self) -> list[types.Checkpoint]:
        return await self._transport.items(f"{self._path}/checkpoints")

    async def rollback(self, checkpoint: str, *, keep_current: bool | None = None) -> types.Sandbox:
        body = {"checkpoint": checkpoint, "keep_current": keep_current}
        return cast(types.Sandbox, await self._operate("rollback", body))

    async def fork(
        self, count: int = 1, /, **options: Unpack[types.ForkSandbox]
    ) -> list["Sandbox"]:
        """Copies it, with its running processes."""
        path, body = f"{self._path}/fork", {"count": count, **options}

        async def undo(operation: Any) -> None:
            # One that waits for room may take an hour. It fails once this sandbox is deleted.
            if operation["state"] != "pending" or not options.get("queue_s"):
                for copy in (await self._transport.finish(operation))["sandboxes"]:
                    await Sandbox(self._transport, copy["id"]).delete()

        async with self._transport.undoing(path, body, undo) as once:
            forked = await self._transport.operate("POST", path, once, json=body)
        copies = [Sandbox(self._transport, it["id"]) for it in forked["sandboxes"]]
        for copy in copies:
            self._forks[copy.id], copy._siblings = copy, self._forks
        return copies

    async def promote(self, fork: "Sandbox | str") -> types.Sandbox:
        """Takes on a fork's state, and keeps its own id, policy and ports."""
        id = fork if isinstance(fork, str) else fork.id
        return cast(types.Sandbox, await self._operate("promote", {"from": id}))

    async def steps(self) -> list[types.Step]:
        """Its commands, cells and writes, oldest first."""
        return await self._transport.items(f"{self._path}/steps")

    async def step(self, n: int) -> types.Step:
        """With the end of its output."""
        return cast(types.Step, await self._transport.call("GET", self._path + route("steps", n)))

    async def undo(self, steps: int | None = None, *, before: int | None = None) -> types.Undone:
        """Takes back the last step, the last `steps`, or all from the step `before` on."""
        return cast(types.Undone, await self._operate("undo", {"steps": steps, "before": before}))

    async def diff(self, **between: Unpack[Comparison]) -> types.Diff:
        """The paths that were added, changed and removed."""
        found = await self._transport.call("GET", f"{self._path}/diff", query=_query(between))
        return cast(types.Diff, found)

    async def patch(self, **between: Unpack[Comparison]) -> bytes:
        """The same changes, for `git apply`."""
        query = {**_query(between), "format": "patch"}
        return (await self._transport.send("GET", f"{self._path}/diff", query=query)).content


def _query(between: Comparison) -> dict[str, object]:
    return {"from" if name == "since" else name: value for name, value in between.items()}
