"""What threads do differently. `aio.runtime` is the other half."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from contextlib import nullcontext as uncancelled
from time import sleep
from typing import TypeAlias, TypeVar

from ..content import Block, Source, as_bytes

__all__ = ["Content", "alongside", "body_of", "closing", "sleep", "uncancelled"]

T = TypeVar("T")
Content: TypeAlias = Block | Source
BLOCK_BYTES = 256 << 10


def body_of(content: Content) -> bytes | Iterable[bytes]:
    if isinstance(content, Block):
        return as_bytes(content)
    if read := getattr(content, "read", None):
        return iter(lambda: as_bytes(read(BLOCK_BYTES)), b"")
    return map(as_bytes, content)


def alongside(side: Callable[[], None], main: Callable[[], T]) -> T:
    """Runs both, and returns what `main` does."""
    threads = ThreadPoolExecutor(1)
    running = threads.submit(side)
    threads.shutdown(wait=False)
    result = main()
    running.result()
    return result
