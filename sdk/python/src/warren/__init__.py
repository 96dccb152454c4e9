"""Sandboxes for AI agents that fork, roll back and undo.

    from warren import Sandbox

    with Sandbox.create() as box:
        print(box.run("uname -a").check().stdout)

`AsyncSandbox` and `AsyncClient` are the same, for asyncio and Trio.
"""

from . import errors, types
from .aio.client import Client as AsyncClient
from .aio.sandbox import Sandbox as AsyncSandbox
from .output import Chunk, Result
from .sync.client import Client
from .sync.sandbox import Sandbox

__all__ = ["AsyncClient", "AsyncSandbox", "Chunk", "Client", "Result", "Sandbox", "errors", "types"]
