"""A context is one Jupyter kernel, which runs one cell at a time."""

import asyncio
import json
import queue
import re
import shlex
import socket
import tempfile
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any

from jupyter_client.manager import AsyncKernelManager

Event = dict[str, Any]
# A value of None removes the variable.
Variables = dict[str, str | None]

START_SECONDS = 600
FORMATS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
    "e2b/data": "data",
    "e2b/chart": "chart",
    "e2b/json": "json",
}
PREPARE_PYTHON = """exec('''
import sys
sys.path.append("/opt/interpreter")
try:
    import warren_kernel.formats
    from warren_kernel.reseeding import reseed
finally:
    sys.path.pop()
reseed()
''', {})"""
COLOURS = re.compile(r"\x1b\[[0-9;]*m")


def set_in_python(name: str, value: str | None) -> str:
    call = f"pop({name!r}, None)" if value is None else f"update({ {name: value}!r})"
    return f"__import__('os').environ.{call}"


def set_in_bash(name: str, value: str | None) -> str:
    if value is None:
        return f"unset -- {shlex.quote(name)}"
    return f"export -- {shlex.quote(f'{name}={value}')}"


def set_in_javascript(name: str, value: str | None) -> str:
    variable = f"process.env[{json.dumps(name)}]"
    return f"delete {variable};" if value is None else f"{variable} = {json.dumps(value)};"


@dataclass
class Language:
    kernel: str
    set_variable: Callable[[str, str | None], str]
    # Runs before the first cell in each sandbox, since a fork inherits its parent's RNG state.
    reseed: str = ""


LANGUAGES = {
    "python": Language("python3", set_in_python, PREPARE_PYTHON),
    "bash": Language("bash", set_in_bash),
    "javascript": Language("javascript", set_in_javascript),
}


class Context:
    def __init__(self, id: str, language: str, cwd: str, inherited: dict[str, str]) -> None:
        self.description = {"id": id, "language": language, "cwd": cwd}
        self.turn = asyncio.Lock()
        self._language = LANGUAGES[language]
        self._inherited = inherited
        self._manager: Any = None
        self._client: Any = None
        self._applied: dict[str, str] = {}
        self._reseeded_for = ""

    async def ensure_started(self) -> None:
        if self._manager and await self._manager.is_alive():
            return
        await self.stop()
        self._sockets = tempfile.TemporaryDirectory(dir="/dev/shm")
        # Unix sockets, since TCP could be reached through the sandbox's exposed ports.
        manager = self._manager = AsyncKernelManager(
            kernel_name=self._language.kernel,
            transport="ipc",
            ip=f"{self._sockets.name}/kernel",
            connection_file=f"{self._sockets.name}/connection.json",
        )
        # A kernel that polls its parent, or a client its heartbeat, would never let the guest idle.
        await manager.start_kernel(
            cwd=self.description["cwd"],
            independent=True,
            extra_arguments=["--HistoryManager.enabled=False"],
        )
        self._client = manager.client()
        self._client.start_channels(hb=False, stdin=False)
        await self._client.wait_for_ready(START_SECONDS)
        self._applied, self._reseeded_for = {}, ""

    async def stop(self) -> None:
        manager, client = self._manager, self._client
        self._manager = self._client = None
        if client:
            for channel in (client.shell_channel, client.iopub_channel, client.control_channel):
                channel.stop()
        if manager and manager.has_kernel:
            await manager.shutdown_kernel(now=True)

    async def interrupt(self) -> None:
        if self._manager:
            await self._manager.interrupt_kernel()

    async def prepare(self, variables: dict[str, str]) -> None:
        """Leaves the kernel with these variables, and none that an earlier cell was given."""
        await self.ensure_started()
        changes: Variables = {name: self._inherited.get(name) for name in self._applied}
        changes |= variables
        lines = [
            self._language.set_variable(name, value)
            for name, value in changes.items()
            if value is None or self._applied.get(name) != value
        ]
        # The host name is the sandbox's id.
        if self._reseeded_for != socket.gethostname() and self._language.reseed:
            lines.append(self._language.reseed)
        self._applied, self._reseeded_for = variables, socket.gethostname()
        if lines:
            await self.run_silently("\n".join(lines))

    async def run_silently(self, code: str) -> None:
        async for _ in self.run(code, silent=True):
            pass

    async def run(self, code: str, silent: bool = False) -> AsyncIterator[Event]:
        manager, client = self._manager, self._client
        sent = client.execute(code, silent=silent, allow_stdin=False, stop_on_error=False)
        while manager is self._manager:
            try:
                message = await client.get_iopub_msg(timeout=1)
            except queue.Empty:
                if await manager.is_alive():
                    continue
                break
            if message["parent_header"].get("msg_id") != sent:
                continue
            if message["content"].get("execution_state") == "idle":
                # Drain the shell replies, which repeat what is known and would pile up.
                while await client.shell_channel.msg_ready():
                    await client.get_shell_msg()
                return
            if event := describe(message["msg_type"], message["content"]):
                yield event
        value = "the kernel was restarted, exited or ran out of memory; its variables are gone"
        yield {"type": "error", "name": "KernelDied", "value": value, "traceback": ""}


def describe(kind: str, content: dict[str, Any]) -> Event | None:
    match kind:
        case "stream":
            return {"type": content["name"], "text": content["text"], "timestamp": time.time_ns()}
        case "execute_input":
            return {"type": "number_of_executions", "execution_count": content["execution_count"]}
        case "execute_result" | "display_data":
            data = content["data"]
            result = {FORMATS[media]: data[media] for media in data.keys() & FORMATS}
            if extra := {media: data[media] for media in data.keys() - FORMATS}:
                result["extra"] = extra
            return {"type": "result", "is_main_result": kind == "execute_result", **result}
        case "error":
            traceback = COLOURS.sub("", "\n".join(content["traceback"]))
            name, value = content["ename"], content["evalue"]
            return {"type": "error", "name": name, "value": value, "traceback": traceback}
    return None
