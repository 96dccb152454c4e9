"""Templates, and building them."""

import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import Unpack, cast

from ..errors import WarrenError
from ..types import BuildEvent, BuildTemplate, Operation, Template
from .runtime import Content, uncancelled
from .transport import Transport, route


class Templates:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    async def build(
        self,
        *,
        on_event: Callable[[BuildEvent], object] | None = None,
        **request: Unpack[BuildTemplate],
    ) -> Template:
        """Returns when the build has ended. Giving up on it cancels it."""
        operation: Operation = await self._transport.call("POST", route("templates"), json=request)
        build = route("templates", "builds", operation["id"])
        try:
            if on_event:
                async for event in self._transport.pages(f"{build}/log", {}, wait=True):
                    on_event(event)
            return cast(Template, await self._transport.finish(operation))
        except WarrenError:
            raise
        except BaseException:
            with uncancelled(), suppress(WarrenError):
                await self._transport.call("POST", f"{build}/cancel")
            raise

    async def upload(self, archive: Content) -> str:
        """Stores a tar archive for some hours, and returns the id to give as `context`."""
        id = uuid.uuid4().hex
        await self._transport.call("PUT", route("templates", "uploads", id), content=archive)
        return id

    async def get(self, name: str) -> Template:
        return cast(Template, await self._transport.call("GET", route("templates", name)))

    async def tag(self, name: str, template: str) -> Template:
        """Points `name` at the version that `template` means now."""
        place, body = route("templates", name), {"template": template}
        return cast(Template, await self._transport.call("PUT", place, json=body))

    async def share(self, name: str, shared: bool = True) -> Template:
        """Offers it to every project. Only an admin may."""
        place, body = route("templates", name), {"shared": shared}
        return cast(Template, await self._transport.call("PATCH", place, json=body))

    async def delete(self, name: str) -> None:
        await self._transport.call("DELETE", route("templates", name))

    async def clear_cache(self) -> None:
        await self._transport.call("DELETE", route("templates", "builds", "cache"))

    async def list(self) -> list[Template]:
        return await self._transport.items(route("templates"))
