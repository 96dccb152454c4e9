"""A server, as one key sees it."""

from collections.abc import AsyncIterator, Mapping
from datetime import datetime
from typing import Self, cast

from .. import types
from . import resources
from .sandbox import Sandbox
from .templates import Templates
from .transport import RETRY_S, WAIT, Transport, labels, route


class Client:
    """`url` and `key` default to WARREN_URL and WARREN_API_KEY, and then to the local server's.

    An admin may name another `project`, which defaults to WARREN_PROJECT. A request that fails
    for a passing reason is repeated for `retry_s` seconds.
    """

    def __init__(
        self,
        url: str | None = None,
        key: str | None = None,
        *,
        project: str | None = None,
        retry_s: float = RETRY_S,
    ) -> None:
        self.transport = transport = Transport(url, key, project, retry_s)
        self.approvals = resources.Approvals(transport)
        self.checkpoints = resources.Checkpoints(transport)
        self.keys = resources.Keys(transport)
        self.nodes = resources.Nodes(transport)
        self.projects = resources.Projects(transport)
        self.secrets = resources.Secrets(transport)
        self.templates = Templates(transport)
        self.volumes = resources.Volumes(transport)
        self.webhooks = resources.Webhooks(transport)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self.transport.close()

    async def sandboxes(
        self, *, state: types.State | None = None, metadata: Mapping[str, str] | None = None
    ) -> list[Sandbox]:
        """Newest first."""
        found = await self.transport.items(route("sandboxes"), state=state, **labels(metadata))
        return [Sandbox(self.transport, it["id"]).keep() for it in found]

    async def events(
        self,
        *,
        after: str | None = None,
        sandbox: str | None = None,
        type: str | None = None,
        follow: bool = False,
    ) -> AsyncIterator[types.Event]:
        """Oldest first, from the one `after` an event's id."""
        while True:
            query = {"cursor": after, "sandbox": sandbox, "type": type, "limit": 1000}
            headers = WAIT if follow else None
            page = await self.transport.call("GET", route("events"), query=query, headers=headers)
            for event in page["items"]:
                after = event["id"]
                yield event
            if not page["items"] and not follow:
                return

    async def usage(
        self,
        start: datetime | None = None,
        end: datetime | None = None,
        *,
        metadata: Mapping[str, str] | None = None,
    ) -> types.Usage:
        query = _span(start, end) | labels(metadata)
        return cast(types.Usage, await self.transport.call("GET", route("usage"), query=query))

    async def usage_by_period(
        self,
        start: datetime | None = None,
        end: datetime | None = None,
        *,
        hourly: bool = False,
        metadata: Mapping[str, str] | None = None,
    ) -> list[types.Usage]:
        query = _span(start, end) | labels(metadata)
        return await self.transport.items(route("usage", "periods"), hourly=hourly, **query)

    async def storage(self) -> types.Storage:
        """What holds the project's space."""
        return cast(types.Storage, await self.transport.call("GET", route("storage")))

    async def prunable(self, older_than_s: int | None = None) -> types.Prunable:
        """The checkpoints that `warren prune` would delete."""
        place, query = route("storage", "prunable"), {"older_than_s": older_than_s}
        return cast(types.Prunable, await self.transport.call("GET", place, query=query))


def _span(start: datetime | None, end: datetime | None) -> dict[str, str]:
    times = {"from": start, "to": end}
    return {name: time.astimezone().isoformat() for name, time in times.items() if time}
