"""What a command writes, and how it ends."""

from dataclasses import dataclass
from typing import Literal, Self

from .exceptions import CommandFailed

QUOTED_CHARACTERS = 2000


@dataclass(frozen=True)
class Chunk:
    """A piece of output."""

    stream: Literal["stdout", "stderr"]
    data: bytes
    text: str
    """As UTF-8. A character that is split between two chunks comes with the second."""
    offset: int
    """Give it to `Command.output` to go on after this chunk."""


@dataclass(frozen=True)
class Result:
    exit_code: int
    """As a shell gives it: 127 for a missing program, and 128 + N for signal N."""
    stdout: str
    stderr: str
    timed_out: bool
    out_of_memory: bool
    truncated: bool
    """Whether some output is missing."""
    step: int | None
    """The step that the command was, for `undo` and `diff`."""
    notice: str | None
    """In the first result after a crash: what the sandbox has lost."""

    @property
    def ok(self) -> bool:
        return self.exit_code == 0

    def check(self) -> Self:
        """Raises `CommandFailed` unless the command succeeded."""
        if self.ok:
            return self
        how = "timed out" if self.timed_out else f"exited with {self.exit_code}"
        said = (self.stderr or self.stdout)[-QUOTED_CHARACTERS:].strip()
        message = f"the command {how}" + (f": {said}" if said else "")
        raise CommandFailed(message, self.exit_code, self.stdout, self.stderr)
