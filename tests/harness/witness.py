"""A process in a guest whose memory and file the host can verify, down to the last byte.

Their contents follow from the steps that the process has taken, so a tuple of steps names a state.
"""

from collections.abc import Iterable
from pathlib import Path
from zlib import crc32

from . import witness_program as program
from .api import Sandbox

Steps = tuple[int, ...]


def start(sandbox: Sandbox, *steps: int) -> Sandbox:
    source = Path(program.__file__).read_text()
    sandbox.start("python3", "-ISc", source).wait_for_output(b"ready")
    for number in steps:
        step(sandbox, number)
    return sandbox


def step(sandbox: Sandbox, number: int) -> Steps:
    return tuple(_ask(sandbox, f"step {number}"))


def verified_steps(sandbox: Sandbox) -> Steps:
    """The steps that the process remembers, once its memory and its file have borne them out."""
    memory, disk, *steps = _ask(sandbox, "report")
    assert memory == crc32(_expected("memory", steps)), f"the memory is wrong after {steps}"
    assert disk == crc32(_expected("disk", steps)), f"the disk is wrong after {steps}"
    return tuple(steps)


def file_is_at(sandbox: Sandbox, steps: Steps, **query: str) -> bool:
    """For a disk that has no process to ask."""
    return sandbox.read(program.DATA_FILE, **query) == _expected("disk", steps)


def is_running(sandbox: Sandbox) -> bool:
    return sandbox.exec("pgrep", "-x", "python3")["exit_code"] == 0


def _ask(sandbox: Sandbox, question: str) -> list[int]:
    script = f"echo {question} >{program.QUESTIONS}; read answer <{program.ANSWERS}; echo $answer"
    return list(map(int, sandbox.sh(script).split()))


def _expected(medium: str, steps: Iterable[int]) -> bytearray:
    expected = bytearray(program.SIZE)
    for number in steps:
        for offset, data in program.changes(medium, number):
            expected[offset : offset + len(data)] = data
    return expected
