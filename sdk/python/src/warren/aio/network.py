"""A sandbox's way out, and its ways in."""

from collections.abc import AsyncIterator
from typing import Unpack, cast

from ..types import NetworkDecision, NetworkPolicy, Port
from .transport import Transport, route


class Network:
    def __init__(self, transport: Transport, sandbox: str) -> None:
        self._transport, self._path = transport, f"{sandbox}/network"

    async def get(self) -> NetworkPolicy:
        return cast(NetworkPolicy, await self._transport.call("GET", self._path))

    async def set(self, **policy: Unpack[NetworkPolicy]) -> NetworkPolicy:
        """Replaces the whole policy, and returns once that is in force."""
        return cast(NetworkPolicy, await self._transport.call("PUT", self._path, json=policy))

    def log(self, *, follow: bool = False) -> AsyncIterator[NetworkDecision]:
        """The gateway's decisions, oldest first."""
        return self._transport.pages(f"{self._path}/log", {}, wait=follow)


class Ports:
    def __init__(self, transport: Transport, sandbox: str) -> None:
        self._transport, self._path = transport, f"{sandbox}/ports"

    async def expose(
        self, port: int, *, public: bool = False, host_header: str | None = None
    ) -> Port:
        """Gives it a URL. Unless it is public, send its token as `Warren-Port-Token`."""
        body = {"port": port, "public": public, "host_header": host_header}
        return cast(Port, await self._transport.call("POST", self._path, json=body))

    async def unexpose(self, port: int) -> None:
        await self._transport.call("DELETE", self._path + route(port))

    async def list(self) -> list[Port]:
        return await self._transport.items(self._path)
