"""The files of a sandbox or a volume."""

from collections.abc import AsyncGenerator
from typing import cast

from ..content import StrPath, guest_path, required
from ..types import FileInfo
from .runtime import Content
from .transport import Transport


class Files:
    """In a sandbox, a relative path starts where commands do."""

    def __init__(
        self,
        transport: Transport,
        owner: str,
        user: str | None = None,
        checkpoint: str | None = None,
    ) -> None:
        self._transport, self._owner, self._path = transport, owner, f"{owner}/files"
        self._user, self._checkpoint = user, checkpoint

    def as_user(self, user: str | None) -> "Files":
        """The same files, as another user of the sandbox."""
        return Files(self._transport, self._owner, user, self._checkpoint)

    def at(self, checkpoint: str) -> "Files":
        """The sandbox's files as they were at a checkpoint, for reading."""
        return Files(self._transport, self._owner, self._user, checkpoint)

    def _query(self, path: StrPath) -> dict[str, str | None]:
        return {"path": guest_path(path), "user": self._user, "checkpoint": self._checkpoint}

    async def read(self, path: StrPath) -> bytes:
        return (await self._transport.send("GET", self._path, query=self._query(path))).content

    async def read_text(self, path: StrPath, encoding: str = "utf-8") -> str:
        return (await self.read(path)).decode(encoding)

    def stream(self, path: StrPath) -> AsyncGenerator[bytes, None]:
        """For a file that is large, or whose size you do not trust."""
        return self._transport.download(self._path, **self._query(path))

    async def write(
        self,
        path: StrPath,
        content: Content,
        *,
        mode: int | None = None,
        if_sha256: str | None = None,
    ) -> FileInfo:
        """Makes missing folders. An open file or an iterable is streamed, and so is not retried.

        With `if_sha256`, a sandbox's file is replaced only if its contents have that digest.
        """
        octal = None if mode is None else f"{mode:o}"
        query = {**self._query(path), "mode": octal, "if_sha256": if_sha256}
        written = await self._transport.call(
            "PUT", self._path, query=query, content=required(content)
        )
        return cast(FileInfo, written)

    async def stat(self, path: StrPath) -> FileInfo:
        found = await self._transport.call("GET", f"{self._path}/stat", query=self._query(path))
        return cast(FileInfo, found)

    async def remove(self, path: StrPath, *, recursive: bool = False) -> None:
        query = {**self._query(path), "recursive": recursive}
        await self._transport.call("DELETE", self._path, query=query)

    async def mkdir(self, path: StrPath) -> FileInfo:
        return await self._change("mkdir", {"path": guest_path(path)})

    async def move(self, source: StrPath, destination: StrPath) -> FileInfo:
        return await self._change(
            "move", {"from": guest_path(source), "to": guest_path(destination)}
        )

    async def _change(self, verb: str, body: dict[str, str]) -> FileInfo:
        if self._checkpoint:
            raise ValueError("a checkpoint's files cannot be changed")
        body |= {"user": self._user} if self._user else {}
        return cast(FileInfo, await self._transport.call("POST", f"{self._path}/{verb}", json=body))

    def archive(self, path: StrPath) -> AsyncGenerator[bytes, None]:
        """A folder's contents, as tar. The guest makes it, so unpack it with `filter="data"`."""
        return self._transport.download(f"{self._path}/archive", **self._query(path))

    async def extract(self, path: StrPath, archive: Content) -> FileInfo:
        """Unpacks a tar or tar.gz archive in a folder."""
        place, query = f"{self._path}/archive", self._query(path)
        return cast(
            FileInfo,
            await self._transport.call("PUT", place, query=query, content=required(archive)),
        )

    async def list(self, path: StrPath = ".") -> list[FileInfo]:
        return await self._transport.items(f"{self._path}/list", **self._query(path))
