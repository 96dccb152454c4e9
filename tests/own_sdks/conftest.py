"""Fixtures. The SDKs find their server and project through the environment."""

import socket
import threading
from contextlib import suppress

import pytest
from harness import CLUSTER


@pytest.fixture(autouse=True)
def environment(api, monkeypatch):
    monkeypatch.setenv("WARREN_URL", api.url)
    monkeypatch.setenv("WARREN_API_KEY", api.key)


@pytest.fixture
def lossy(api, monkeypatch):
    """Puts a proxy before the server. It hangs up in place of the first reply to each request of a
    sandbox's life, and returns a list of those that are still to come."""
    doomed = [b"POST /v1/sandboxes ", b"/commands HTTP", b"if_sha256", b"DELETE /v1/sandb"]
    # A cluster has a public URL, so its output is read from there and not through the proxy.
    doomed += [] if CLUSTER else [b"GET /v1/attach"]
    host, port = api.url.removeprefix("http://").split(":")

    def carry(client):
        cut = threading.Event()

        def replies():
            with suppress(OSError):
                while (data := server.recv(65536)) and not cut.is_set():
                    client.sendall(data)
                client.shutdown(socket.SHUT_RDWR)

        with client, socket.create_connection((host, int(port))) as server, suppress(OSError):
            threading.Thread(target=replies, daemon=True).start()
            while data := client.recv(65536):
                if found := next((text for text in doomed if text in data), None):
                    doomed.remove(found)
                    cut.set()
                server.sendall(data)

    def accept():
        with suppress(OSError):
            while True:
                threading.Thread(target=carry, args=listener.accept()[:1], daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        monkeypatch.setenv("WARREN_URL", f"http://127.0.0.1:{listener.getsockname()[1]}")
        yield doomed
        listener.shutdown(socket.SHUT_RDWR)
