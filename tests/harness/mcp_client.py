"""The official MCP client, for tests that are not async. The emulated KVM host lacks it."""

import json
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from typing import Any
from urllib.parse import urlencode

import httpx2
from anyio.from_thread import BlockingPortal, start_blocking_portal
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client

from .api import Api
from .environment import BINARY, patience


class Tools:
    def __init__(self, portal: BlockingPortal, client: Client) -> None:
        self.portal = portal
        self.client = client

    def listed(self) -> list[Any]:
        return self.portal.call(self.client.list_tools).tools

    def result(self, tool: str, /, **arguments: Any) -> Any:
        return self.portal.call(partial(self.client.call_tool, tool, arguments))

    def blocks(self, tool: str, /, **arguments: Any) -> list[Any]:
        """Of a call that must succeed."""
        result = self.result(tool, **arguments)
        assert not result.is_error, result.content
        return result.content

    def texts(self, tool: str, /, **arguments: Any) -> list[str]:
        return [block.text for block in self.blocks(tool, **arguments)]

    def json(self, tool: str, /, **arguments: Any) -> Any:
        return json.loads(self.texts(tool, **arguments)[0])

    def error(self, tool: str, /, **arguments: Any) -> str:
        """Of a call that must fail."""
        result = self.result(tool, **arguments)
        assert result.is_error, result.content
        return result.content[0].text


@asynccontextmanager
async def _over_http(api: Api, settings: list[tuple[str, Any]]) -> AsyncIterator[Any]:
    headers = {"Authorization": f"Bearer {api.key}"}
    # Loading the system's certificates is slow, and this speaks plain HTTP to loopback.
    http = httpx2.AsyncClient(headers=headers, timeout=patience(150), verify=False, trust_env=False)
    url = f"{api.url}/mcp?{urlencode(settings)}"
    async with http, streamable_http_client(url, http_client=http) as streams:
        yield streams


def _over_stdio(api: Api, settings: list[tuple[str, Any]]) -> StdioServerParameters:
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings]
    environment = {"WARREN_URL": api.url, "WARREN_API_KEY": api.key}
    return StdioServerParameters(command=str(BINARY), args=["mcp", *flags], env=environment)


TRANSPORTS = {"stdio": _over_stdio, "http": _over_http}


@contextmanager
def connect(api: Api, transport: str, mode: str = "auto", **settings: Any) -> Iterator[Tools]:
    """`settings` are the operator's: flags, or the URL's parameters. A list gives several."""
    lists = {name: it if isinstance(it, list) else [it] for name, it in settings.items()}
    pairs = [(name, value) for name, values in lists.items() for value in values]
    client = Client(TRANSPORTS[transport](api, pairs), mode=mode)
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(client):
        yield Tools(portal, client)
