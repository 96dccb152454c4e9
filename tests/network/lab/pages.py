"""What the mock sites answer. Every site has the same pages."""

import gzip
import os
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import parse_qsl, quote, urlsplit

from harness import MIB

from .journal import Request

# The ways in which a site may quote a credential, from which the gateway scrubs it.
ESCAPES = {
    "plain": lambda text: text,
    "json": lambda text: text.replace("/", "\\/"),
    "percent": lambda text: quote(text, safe=""),
}


@dataclass
class Response:
    status: int = 200
    headers: dict[str, str] = field(default_factory=dict)
    # Each is sent as a chunk of its own.
    body: Iterable[bytes] = (b"served",)


class Pages:
    def __init__(self, repositories: Path) -> None:
        self.repositories = repositories
        self.git_authorization: str | None = None
        self.files: dict[str, Response] = {}
        # By the form of an echo, or the path under /reflect: a text that is sent right after the
        # secret, in the same way.
        self.decoys: dict[str, str] = {}

    def respond(self, request: Request) -> Response:
        url = urlsplit(request.target)
        query = dict(parse_qsl(url.query))
        match url.path.split("/")[1:]:
            case ["redirect"]:
                return Response(302, {"location": query["to"]})
            case ["hang-up", *_]:
                return Response(headers={"connection": "close"})
            case ["echo", form]:
                return self._echo(form, request.headers.get("authorization", ""))
            case ["reflect", header, escape]:
                text = ESCAPES[escape](f"{request.headers[header]} {self.decoys[url.path]}")
                return Response(int(query.get("status", 200)), body=[text.encode()])
            case ["zeros", mib]:
                return Response(body=(bytes(MIB) for _ in range(int(mib))))
            case ["git", *path]:
                return self._git(request, "/".join(path), url.query)
        return self.files.get(url.path, Response())

    def _echo(self, form: str, authorization: str) -> Response:
        text = f"{authorization} {self.decoys[form]}"
        return {
            "plain": Response(body=[text.encode()]),
            "header": Response(headers={"x-echo": text}),
            "split": Response(body=[letter.encode() for letter in text]),
            "gzipped": Response(200, {"content-encoding": "gzip"}, [gzip.compress(text.encode())]),
        }[form]

    def _git(self, request: Request, path: str, query: str) -> Response:
        if request.headers.get("authorization", "") != self.git_authorization:
            return Response(401, {"www-authenticate": 'Basic realm="git"'})
        variables = {
            "PATH": os.environ["PATH"],
            "GIT_PROJECT_ROOT": str(self.repositories),
            "GIT_HTTP_EXPORT_ALL": "1",
            "GIT_PROTOCOL": request.headers.get("git-protocol", ""),
            "REMOTE_USER": "git",
            "REQUEST_METHOD": request.method,
            "PATH_INFO": f"/{path}",
            "QUERY_STRING": query,
            "HTTP_CONTENT_ENCODING": request.headers.get("content-encoding", ""),
            "CONTENT_TYPE": request.headers.get("content-type", ""),
        }
        reply = subprocess.check_output(["git", "http-backend"], input=request.body, env=variables)
        head, _, body = reply.partition(b"\r\n\r\n")
        headers = dict(line.lower().split(": ", 1) for line in head.decode().splitlines())
        return Response(int(headers.pop("status", "200")[:3]), headers, [body])
