"""What an event loop does differently. `sync.runtime` is the other half."""

from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import AbstractContextManager
from contextlib import aclosing as closing
from typing import Any, TypeAlias, TypeVar

import anyio
from anyio import sleep

from ..content import Block, Source, as_bytes

__all__ = ["Content", "alongside", "body_of", "closing", "sleep", "uncancelled"]

T = TypeVar("T")
Content: TypeAlias = Block | Source | AsyncIterable[bytes]
BLOCK_BYTES = 256 << 10


def uncancelled() -> AbstractContextManager[Any]:
    """Lets a clean-up finish in a task that has been cancelled."""
    return anyio.CancelScope(shield=True)


def body_of(content: Content) -> bytes | AsyncIterable[bytes]:
    if isinstance(content, Block):
        return as_bytes(content)
    return content if isinstance(content, AsyncIterable) else _blocks(content)


async def _blocks(source: Source) -> AsyncIterator[bytes]:
    if read := getattr(source, "read", None):
        while block := await anyio.to_thread.run_sync(read, BLOCK_BYTES):
            yield as_bytes(block)
    else:
        for block in source:
            yield as_bytes(block)


async def alongside(
    side: Callable[[], Coroutine[Any, Any, None]], main: Callable[[], Awaitable[T]]
) -> T:
    """Runs both, and returns what `main` does."""
    try:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(side)
            result = await main()
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return result
