"""What a caller may give as the path and the contents of a file."""

from collections.abc import Iterable
from os import PathLike, fspath
from pathlib import PurePath
from typing import IO, TypeAlias, TypeVar

T = TypeVar("T")
StrPath: TypeAlias = str | PathLike[str]
Block: TypeAlias = str | bytes | bytearray | memoryview
Source: TypeAlias = IO[bytes] | IO[str] | Iterable[Block]


def guest_path(path: StrPath) -> str:
    """The guest runs Linux, whatever the caller does."""
    return path.as_posix() if isinstance(path, PurePath) else fspath(path)


def as_bytes(block: Block) -> bytes:
    if not isinstance(block, Block):
        raise TypeError(f"contents are text or bytes, not {type(block).__name__}")
    return block.encode() if isinstance(block, str) else bytes(block)


def required(content: T | None) -> T:
    """A request without contents would empty the file."""
    if content is None:
        raise TypeError("contents are text, bytes, an open file or an iterable, not None")
    return content
