"""The code interpreter, on the guest's loopback. Its routes and events are those of E2B's SDKs."""

import asyncio
import json
import os
import re
import uuid
from contextlib import suppress
from typing import Any

from contexts import LANGUAGES, Context, Event
from tornado.iostream import StreamClosedError
from tornado.web import Application, HTTPError, RequestHandler

PORT = 49999
MAX_CONTEXTS = 32
KEEPALIVE_SECONDS = 15
ALIASES = {"js": "javascript", "python3": "python", "sh": "bash"}
QUOTED = re.compile(r"""(['"]).*\1""", re.DOTALL)
PRELOAD = (
    "for _ in 'pandas', 'matplotlib.pyplot', 'matplotlib_inline.backend_inline': __import__(_)"
)

# A language's default context has the language's name for its id.
contexts: dict[str, Context] = {}


class Refusal(HTTPError):  # type: ignore[misc]
    def __init__(self, status: int, message: str) -> None:
        super().__init__(status)
        self.message = message


def language_named(name: str | None) -> str:
    name = (name or "python").lower()
    if (language := ALIASES.get(name, name)) not in LANGUAGES:
        raise Refusal(400, f"the language {name!r} is not offered; use {', '.join(LANGUAGES)}")
    return language


def add_context(id: str, language: str, cwd: str | None) -> Context:
    cwd = os.path.abspath(cwd or ".")
    if not os.path.isdir(cwd) or not os.access(cwd, os.X_OK):
        raise Refusal(400, f"there is no directory {cwd} that the user may enter")
    if len(contexts) >= MAX_CONTEXTS:
        raise Refusal(429, f"the sandbox has {MAX_CONTEXTS} contexts; remove some")
    return contexts.setdefault(id, Context(id, language, cwd, dict(os.environ)))


def find_context(id: str) -> Context:
    if id not in contexts:
        raise Refusal(404, f"there is no context {id!r}")
    return contexts[id]


def shaped(event: Event, for_e2b: bool) -> Event:
    """E2B shows a string without its quotes. The native API has no use for a result's data."""
    if event["type"] != "result":
        return event
    if not for_e2b:
        return {key: value for key, value in event.items() if key not in ("chart", "data", "json")}
    text = event.get("text", "")
    return {**event, "text": text[1:-1]} if QUOTED.fullmatch(text) else event


class Handler(RequestHandler):  # type: ignore[misc]
    """The host has checked the shape of each body."""

    def body(self) -> Any:
        return json.loads(self.request.body or "{}")

    def write_error(self, status: int, **failure: Any) -> None:
        error = failure["exc_info"][1] if "exc_info" in failure else None
        self.finish({"code": status, "message": getattr(error, "message", repr(error))})


class Contexts(Handler):
    def get(self) -> None:
        self.finish(json.dumps([context.description for context in contexts.values()]))

    async def post(self) -> None:
        body = self.body()
        language = language_named(body.get("language"))
        context = add_context(str(uuid.uuid4()), language, body.get("cwd"))
        async with context.turn:
            await context.ensure_started()
        self.finish(context.description)


class OneContext(Handler):
    async def delete(self, id: str) -> None:
        context = find_context(id)
        del contexts[id]
        await context.stop()


class Restart(Handler):
    async def post(self, id: str) -> None:
        context = find_context(id)
        await context.stop()
        async with context.turn:
            await context.ensure_started()


class Execute(Handler):
    running: Context | None = None
    abandoned = False

    def on_connection_close(self) -> None:
        self.abandoned = True
        if self.running:
            self.interrupting = asyncio.create_task(self.running.interrupt())

    def chosen_context(self, body: Any) -> Context:
        if body.get("context_id") and body.get("language"):
            raise Refusal(400, "give a context or a language, not both")
        if body.get("context_id"):
            return find_context(body["context_id"])
        language = language_named(body.get("language"))
        return contexts.get(language) or add_context(language, language, None)

    async def post(self) -> None:
        body = self.body()
        context = self.chosen_context(body)
        keeping_alive = asyncio.create_task(self.keep_alive())
        try:
            async with context.turn:
                await context.prepare(body.get("env_vars") or {})
                if not self.abandoned:
                    await self.run(context, body["code"], body.get("for_e2b", False))
        finally:
            self.running = None
            keeping_alive.cancel()

    async def run(self, context: Context, code: str, for_e2b: bool) -> None:
        async for event in context.run(code):
            # A kernel ignores an interrupt until it has begun.
            if not self.running:
                self.running = context
                if self.abandoned:
                    await context.interrupt()
            await self.send(shaped(event, for_e2b))
        await self.send({"type": "end_of_execution"})

    async def keep_alive(self) -> None:
        while True:
            await self.send({"type": "keepalive"})
            await asyncio.sleep(KEEPALIVE_SECONDS)

    async def send(self, event: Event) -> None:
        if not self.abandoned:
            self.write(json.dumps(event) + "\n")
            with suppress(StreamClosedError):
                await self.flush()


async def serve() -> None:
    python = add_context("python", "python", None)
    await python.ensure_started()
    await python.run_silently(PRELOAD)
    await python.prepare({})
    routes = [
        ("/execute", Execute),
        ("/contexts", Contexts),
        ("/contexts/([^/]+)", OneContext),
        ("/contexts/([^/]+)/restart", Restart),
    ]
    Application(routes).listen(PORT, "127.0.0.1")
    await asyncio.Event().wait()


asyncio.run(serve())
