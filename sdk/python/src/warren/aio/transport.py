"""Requests: keys, retries, pages and operations."""

import os
import random
import time
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from ipaddress import ip_address
from typing import Any
from urllib.parse import quote, urlsplit

import httpx

from ..errors import ApiError, IdempotencyKeyBusy, Unreachable, WarrenError
from ..server import find_server
from ..types import Operation
from .runtime import Content, body_of, sleep, uncancelled

RETRY_S = 60
# Of one long poll: less than proxies allow a silent connection.
WAIT = {"Prefer": "wait=25"}
# Refusals that pass by themselves, and after which nothing has happened.
PASSING = {
    "idempotency_key_busy",
    "node_unavailable",
    "sandbox_starting",
    "storage_unavailable",
    "too_many_requests",
}
# From a proxy whose server is restarting.
BAD_GATEWAY = (502, 503, 504)


def route(*segments: str | int) -> str:
    """The path under /v1. Each segment stays one, whatever it holds."""
    for segment in segments:
        if segment in ("", ".", ".."):
            raise ValueError(f"{segment!r} is not a name or an id")
    return "".join(f"/{quote(str(segment), safe='')}" for segment in segments)


def labels(metadata: Mapping[str, str] | None) -> dict[str, str]:
    return {f"metadata.{key}": value for key, value in (metadata or {}).items()}


class Patience:
    """Paces the attempts at one thing, and gives up some time after the first failure."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self.reset()

    def reset(self) -> None:
        self._deadline: float | None = None
        self._pause = 0.1

    async def after(self, error: Exception) -> None:
        """Waits until the next attempt is due, or raises `error` if there is to be none."""
        is_passing = isinstance(error, ApiError) and error.code in PASSING
        # The server is still at work on the first attempt.
        if isinstance(error, IdempotencyKeyBusy) and self._seconds:
            self._deadline = None
        self._deadline = self._deadline or time.monotonic() + self._seconds
        if not (is_passing or isinstance(error, Unreachable)) or time.monotonic() >= self._deadline:
            raise error
        await sleep(random.uniform(self._pause / 2, self._pause))
        self._pause = min(2 * self._pause, 3)


class Transport:
    def __init__(
        self,
        url: str | None = None,
        key: str | None = None,
        project: str | None = None,
        retry_s: float = RETRY_S,
    ) -> None:
        if not retry_s >= 0:
            raise ValueError(f"retry_s must be 0 or more, not {retry_s}")
        self.url, key = find_server(url, key)
        self.retry_s = retry_s
        self._identity = {"Authorization": f"Bearer {key}"}
        if project := project or os.environ.get("WARREN_PROJECT"):
            self._identity["Warren-Project"] = project
        self.http = httpx.AsyncClient(
            # A create may build its template first, and a command may be silent for hours.
            timeout=httpx.Timeout(None, connect=15),
            # Each command that is being read holds a connection.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=32),
            trust_env=not _is_loopback(self.url),
        )

    async def close(self) -> None:
        await self.http.aclose()

    @asynccontextmanager
    async def open(self, request: httpx.Request) -> AsyncGenerator[httpx.Response, None]:
        """One attempt, whose body is yet to be read."""
        if self.http.is_closed:
            raise WarrenError("this sandbox or client is closed: use it inside its `with` block")
        try:
            response = await self.http.send(request, stream=True)
            try:
                if not response.is_success:
                    await response.aread()
                    raise _refusal(response)
                yield response
            finally:
                await response.aclose()
        except httpx.TransportError as error:
            cause = str(error) or type(error).__name__
            raise Unreachable(f"no whole answer from {self.url}: {cause}") from error

    def build(
        self,
        method: str,
        path: str,
        *,
        query: Mapping[str, Any] | None = None,
        json: Any = None,
        content: Content | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> httpx.Request:
        once = (
            {"Idempotency-Key": str(uuid.uuid4())} if method == "POST" and content is None else {}
        )
        return self.http.build_request(
            method,
            f"{self.url}/v1{path}",
            params={name: it for name, it in (query or {}).items() if it is not None},
            json=json,
            content=None if content is None else body_of(content),
            headers={**self._identity, **once, **(headers or {})},
        )

    async def send(self, method: str, path: str, **parts: Any) -> httpx.Response:
        """Repeats the request for as long as that is safe and may help."""
        request = self.build(method, path, **parts)
        has_stream = not isinstance(parts.get("content", b""), str | bytes)
        has_no_key = method == "POST" and "Idempotency-Key" not in request.headers
        # A repeat would be refused because the first had succeeded.
        has_condition = "if_sha256" in request.url.params
        patience = Patience(0 if has_stream or has_no_key or has_condition else self.retry_s)
        may_have_arrived = False
        while True:
            try:
                async with self.open(request) as response:
                    await response.aread()
                    return response
            except (ApiError, Unreachable) as error:
                is_gone = isinstance(error, ApiError) and error.status == 404
                if method == "DELETE" and may_have_arrived and is_gone:
                    return httpx.Response(204)
                may_have_arrived |= isinstance(error, Unreachable)
                await patience.after(error)

    async def call(self, method: str, path: str, **parts: Any) -> Any:
        response = await self.send(method, path, **parts)
        return response.json() if response.content else None

    @asynccontextmanager
    async def undoing(
        self, path: str, body: object, undo: Callable[[Any], Awaitable[None]]
    ) -> AsyncGenerator[dict[str, str], None]:
        """Gives the headers for a POST, which the server carries out even if its caller gives up.

        If the block is cancelled, the POST is repeated to learn its reply, and `undo` gets that.
        """
        once = {"Idempotency-Key": str(uuid.uuid4())}
        try:
            yield once
        except Exception:
            raise
        except BaseException:
            with uncancelled(), suppress(WarrenError):
                await undo(await self.call("POST", path, json=body, headers=once))
            raise

    async def download(self, path: str, /, **query: Any) -> AsyncGenerator[bytes, None]:
        """Retried only until its first byte, since a file may change."""
        patience, has_begun = Patience(self.retry_s), False
        while True:
            try:
                async with self.open(self.build("GET", path, query=query)) as response:
                    async for block in response.aiter_bytes():
                        has_begun = True
                        yield block
                    return
            except (ApiError, Unreachable) as error:
                if has_begun:
                    raise
                await patience.after(error)

    async def items(self, path: str, /, **query: Any) -> list[Any]:
        """Every page of a list."""
        return [item async for item in self.pages(path, query)]

    async def pages(
        self, path: str, query: Mapping[str, Any], *, wait: bool = False
    ) -> AsyncIterator[Any]:
        """A log always has a next cursor. With `wait` it is followed, and else read to its end."""
        query = {"limit": 1000, **query}
        while True:
            page = await self.call("GET", path, query=query, headers=WAIT if wait else None)
            for item in page["items"]:
                yield item
            cursor = page.get("next_cursor")
            if cursor is None or (cursor == query.get("cursor") and not wait):
                return
            query = {**query, "cursor": cursor}

    async def operate(
        self, method: str, path: str, headers: Mapping[str, str] | None = None, **parts: Any
    ) -> Any:
        """Begins an operation, and returns its result."""
        operation = await self.call(method, path, headers={**WAIT, **(headers or {})}, **parts)
        return operation and await self.finish(operation)

    async def finish(self, operation: Operation) -> Any:
        while operation["state"] in ("pending", "running"):
            operation = await self.call("GET", route("operations", operation["id"]), headers=WAIT)
        if problem := operation.get("error"):
            raise ApiError.of(problem)
        return operation.get("result")


def _refusal(response: httpx.Response) -> Exception:
    if response.headers.get("content-type", "").startswith("application/problem+json"):
        return ApiError.of(response.json())
    detail = f"{response.url.host} answered {response.status_code}, and not as Warren does"
    if response.status_code in BAD_GATEWAY:
        return Unreachable(detail)
    status, title = response.status_code, response.reason_phrase
    return ApiError(
        {"code": "internal", "detail": detail, "retryable": False, "status": status, "title": title}
    )


def _is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
