"""A process in a guest whose memory and file the host can verify, byte for byte.

Their contents follow from the steps that the process has taken, so a tuple of steps names a state.
"""

import hashlib
import json
from pathlib import Path
from typing import Any

from . import witness_program as program
from .api import Sandbox

Steps = tuple[int, ...]


def start(sandbox: Sandbox, *steps: int) -> Sandbox:
    sandbox.start("python3", "-c", Path(program.__file__).read_text()).wait_for_output(b"ready")
    for number in steps:
        step(sandbox, number)
    return sandbox


def step(sandbox: Sandbox, number: int) -> Steps:
    return tuple(_ask(sandbox, f"step {number}")["steps"])


def verified_steps(sandbox: Sandbox) -> Steps:
    """The steps that the process remembers, once its memory and its file have borne them out."""
    report = _ask(sandbox, "report")
    steps = tuple(report["steps"])
    for medium in ("memory", "disk"):
        assert report[medium] == _digest(medium, steps), f"the {medium} is wrong after {steps}"
    return steps


def file_is_at(sandbox: Sandbox, steps: Steps, **query: str) -> bool:
    """For a disk that has no process to ask."""
    data = sandbox.read(program.DATA_FILE, **query)
    return hashlib.sha256(data).hexdigest() == _digest("disk", steps)


def is_running(sandbox: Sandbox) -> bool:
    return sandbox.exec("pgrep", "-x", "python3")["exit_code"] == 0


def _ask(sandbox: Sandbox, question: str) -> Any:
    return json.loads(sandbox.sh(f"echo {question} >{program.QUESTIONS}; cat {program.ANSWERS}"))


def _digest(medium: str, steps: Steps) -> str:
    expected = bytearray(program.SIZE)
    for number in steps:
        for offset, data in program.changes(medium, number):
            expected[offset : offset + len(data)] = data
    return hashlib.sha256(expected).hexdigest()
