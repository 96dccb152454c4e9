"""A Jupyter kernel for Bash or JavaScript, neither of which has one in Debian.

The language runs in a child, which is given two descriptors. It reads cells from the first, each
ended by a NUL, and answers on the second with a line of JSON: `{}`, `{"text": ...}` or
`{"error": [name, value, traceback]}`.
"""

import codecs
import json
import os
import select
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from ipykernel.kernelapp import IPKernelApp
from ipykernel.kernelbase import Kernel

HERE = Path(__file__).parent
PROGRAMS = {"bash": ["bash", HERE / "repl.sh"], "javascript": ["node", HERE / "repl.js"]}
LANGUAGE = sys.argv.pop(1)


class Child:
    def __init__(self) -> None:
        (its_cells, cells), (self.replies, its_replies) = os.pipe(), os.pipe()
        self.process = subprocess.Popen(
            [*map(str, PROGRAMS[LANGUAGE]), str(its_cells), str(its_replies)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            pass_fds=(its_cells, its_replies),
        )
        os.close(its_cells)
        os.close(its_replies)
        self.cells = os.fdopen(cells, "wb")
        # The child's own children may hold its pipes open after it has exited.
        self.exited = os.pidfd_open(self.process.pid)
        pipes = {"stdout": self.process.stdout, "stderr": self.process.stderr}
        decoder = codecs.getincrementaldecoder("utf-8")
        self.streams = {it.fileno(): (name, decoder("replace")) for name, it in pipes.items() if it}

    def close(self) -> None:
        with suppress(OSError):
            self.cells.close()
        os.close(self.replies)
        os.close(self.exited)


class ReplKernel(Kernel):  # type: ignore[misc]
    implementation = "warren"
    implementation_version = "1"
    banner = ""
    language_info = {"name": LANGUAGE}
    child: Child | None = None

    def do_execute(self, code: str, silent: bool, *_: Any, **__: Any) -> dict[str, Any]:
        # An interrupt goes to the whole process group, and is the child's to act on.
        signal.signal(signal.SIGINT, lambda *_: None)
        reply = self.run(code)
        counted = {"execution_count": self.execution_count}
        if "error" in reply:
            name, value, traceback = reply["error"]
            error = {"ename": name, "evalue": value, "traceback": [traceback]}
            self.send_response(self.iopub_socket, "error", error)
            return {"status": "error", **counted, **error}
        if "text" in reply and not silent:
            result = {"data": {"text/plain": reply["text"]}, "metadata": {}, **counted}
            self.send_response(self.iopub_socket, "execute_result", result)
        return {"status": "ok", "payload": [], "user_expressions": {}, **counted}

    def run(self, code: str) -> Any:
        child = self.child = self.child or Child()
        with suppress(BrokenPipeError):
            child.cells.write(code.replace("\0", "").encode(errors="replace") + b"\0")
            child.cells.flush()
        reply = b""
        while not reply.endswith(b"\n"):
            ready = select.select([child.replies, child.exited, *child.streams], [], [])[0]
            # Output comes first, since it was written first.
            self.pass_on_output(child, ready)
            more = os.read(child.replies, 1 << 16) if child.replies in ready else b""
            if not more and (child.replies in ready or child.exited in ready):
                child.close()
                self.child, status = None, child.process.wait()
                return {"error": ["ProcessExited", f"{status}; its variables are gone", ""]}
            reply += more
        return json.loads(reply)

    def pass_on_output(self, child: Child, ready: list[int]) -> None:
        for descriptor in sorted(child.streams.keys() & ready):
            name, decoder = child.streams[descriptor]
            if not (data := os.read(descriptor, 1 << 20)):
                del child.streams[descriptor]
            elif text := decoder.decode(data):
                self.send_response(self.iopub_socket, "stream", {"name": name, "text": text})


IPKernelApp.launch_instance(kernel_class=ReplKernel)
