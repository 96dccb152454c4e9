"""Sends requests that the harness would not, and checks replies."""

import http.client
from contextlib import closing

import httpx
from harness import patience

KIB = 1 << 10


def problem(response, status, code):
    """Checks that the reply is this problem document, and returns its detail."""
    assert response.headers["content-type"] == "application/problem+json", response.text
    document = response.json()
    assert (response.status_code, document["status"], document["code"]) == (status, status, code)
    assert document["title"] and isinstance(document["retryable"], bool)
    return document["detail"]


def anonymous(url, method="GET", **arguments):
    return httpx.request(method, url, trust_env=False, timeout=patience(), **arguments)


def plain_client(server):
    """Unlike httpx, it sends what it is told to, and reads nothing until it has sent it all."""
    return closing(http.client.HTTPConnection(server.address, timeout=patience()))


def authorized(api, **headers):
    return {"Authorization": f"Bearer {api.key}", **headers}


def once(api, route, key, headers=None, **body):
    return api.http.post(route, json=body, headers={"Idempotency-Key": key, **(headers or {})})


def database_bytes(server):
    return b"".join(file.read_bytes() for file in server.data_dir.glob("warren.db*"))
