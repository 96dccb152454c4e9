"""What a project has beside its sandboxes and templates."""

from collections.abc import AsyncGenerator, Sequence
from typing import ClassVar, Generic, TypeVar, Unpack, cast

from .. import types
from .files import Files
from .runtime import Content
from .transport import Transport, route

T = TypeVar("T")


class Collection(Generic[T]):
    name: ClassVar[str]

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    async def _call(self, method: str, *path: str, **parts: object) -> T:
        return cast(T, await self._transport.call(method, route(self.name, *path), **parts))

    async def list(self) -> list[T]:
        return await self._transport.items(route(self.name))


class Deletable(Collection[T]):
    async def delete(self, id_or_name: str) -> None:
        await self._call("DELETE", id_or_name)


class Checkpoints(Deletable[types.Checkpoint]):
    name = "checkpoints"

    async def get(self, id_or_name: str) -> types.Checkpoint:
        return await self._call("GET", id_or_name)

    def export(self, id_or_name: str, *, memory: bool | None = None) -> AsyncGenerator[bytes, None]:
        """As one file, for `load` on another installation."""
        return self._transport.download(route(self.name, id_or_name, "export"), memory=memory)

    async def load(
        self, file: Content, *, name: str | None = None, memory: bool | None = None
    ) -> types.Checkpoint:
        """Imports what `export` gave."""
        query = {"name": name, "memory": memory}
        return await self._call("POST", "import", query=query, content=file)


class Volumes(Deletable[types.Volume]):
    name = "volumes"

    async def create(self, name: str, *, size_mib: int | None = None) -> types.Volume:
        return await self._call("POST", json={"name": name, "size_mib": size_mib})

    async def get(self, name: str) -> types.Volume:
        return await self._call("GET", name)

    def files(self, name: str) -> Files:
        """With no sandbox. Paths start at the volume's root."""
        return Files(self._transport, route(self.name, name))


class Secrets(Deletable[types.Secret]):
    name = "secrets"

    async def set(self, name: str, **secret: Unpack[types.SetSecret]) -> types.Secret:
        return await self._call("PUT", name, json=secret)

    async def restrict(self, name: str, hosts: Sequence[str] | None) -> types.Secret:
        """Changes the hosts that it may be sent to."""
        return await self._call("PATCH", name, json={"hosts": hosts})


class Approvals(Collection[types.Approval]):
    """Requests that the gateway holds until a person decides."""

    name = "approvals"

    async def decide(self, id: str, decision: types.ApprovalDecision) -> types.Approval:
        return await self._call("POST", id, json={"decision": decision})


class Keys(Deletable[types.Key]):
    name = "keys"

    async def create(self, **key: Unpack[types.CreateKey]) -> types.CreatedKey:
        return cast(types.CreatedKey, await self._call("POST", json=key))


class Webhooks(Deletable[types.Webhook]):
    name = "webhooks"

    async def create(self, **webhook: Unpack[types.CreateWebhook]) -> types.CreatedWebhook:
        return cast(types.CreatedWebhook, await self._call("POST", json=webhook))


class Projects(Deletable[types.Project]):
    name = "projects"

    async def create(self, **project: Unpack[types.CreateProject]) -> types.Project:
        return await self._call("POST", json=project)

    async def get(self, id_or_name: str) -> types.Project:
        return await self._call("GET", id_or_name)

    async def set_quotas(self, id_or_name: str, **quotas: Unpack[types.Quotas]) -> types.Project:
        return await self._call("PATCH", id_or_name, json={"quotas": quotas})


class Nodes(Collection[types.NodeInfo]):
    name = "nodes"

    async def drain(self, name: str) -> types.NodeInfo:
        return await self._call("PUT", name, "drain")

    async def undrain(self, name: str) -> types.NodeInfo:
        return await self._call("DELETE", name, "drain")
