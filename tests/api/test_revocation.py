"""Deleting a key ends all that came from it, and nothing else."""

import base64
import hashlib
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import httpx
import pytest
from harness import Sandbox, refused

PORT = 8000


class Holder:
    """A key, with one of each kind of token for a sandbox."""

    def __init__(self, server, api, sandbox):
        made = api.post("/v1/keys")
        self.id, self.api = made["id"], server.client(made["key"])
        self.sandbox = Sandbox(self.api, sandbox.id)
        self.anonymous = httpx.Client(base_url=server.url, trust_env=False, timeout=60)
        link = server.client(self.api.post("/v1/keys", session=True)["key"])
        self.session = server.client(link.post("/v1/keys", session=True)["key"])
        started = self.api.post(f"{sandbox.path}/commands", cmd=["true"])
        self.attach = started["attach"]
        self.port = self.api.post(f"{sandbox.path}/ports", port=PORT)
        connect = f"/sandboxes/{sandbox.id}/connect"
        self.e2b = self.anonymous.post(connect, headers={"X-API-Key": made["key"]}).json()
        asked = self.anonymous.get("/templates/a/files/abc", headers={"X-API-Key": made["key"]})
        self.upload_url = asked.json()["url"]

    def statuses(self):
        token, get = self.e2b["envdAccessToken"], self.anonymous.get
        digest = hashlib.sha256(f"/etc/hostname:read::{token}".encode()).digest()
        signature = "v1_" + base64.b64encode(digest).decode().rstrip("=")
        host = urlsplit(self.port["url"]).netloc
        other_port = host.replace(str(PORT), str(PORT + 1), 1)
        replies = [
            self.session.http.get("/v1/sandboxes"),
            get(self.attach["url"], params={"token": self.attach["token"]}),
            get("/", headers={"Host": host, "Warren-Port-Token": self.port["token"]}),
            get("/health", headers={"E2b-Sandbox-Id": self.sandbox.id, "X-Access-Token": token}),
            get("/files", params={"path": "/etc/hostname", "signature": signature}),
            get(
                "/",
                headers={"Host": other_port, "Warren-Port-Token": self.e2b["trafficAccessToken"]},
            ),
            self.anonymous.put(self.upload_url, content=b"files"),
        ]
        return [reply.status_code for reply in replies]


def test_a_deleted_keys_tokens_and_sessions_are_refused_and_anothers_are_not(server, api, sandbox):
    gone, kept = (Holder(server, api, sandbox) for _ in range(2))
    # Nothing listens on the ports, which only one who is let in can learn.
    let_in = [200, 200, 502, 204, 200, 502, 200]
    assert gone.statuses() == let_in
    child = server.client(gone.api.post("/v1/keys")["key"])

    api.delete(f"/v1/keys/{gone.id}")

    assert gone.statuses() == [401, 401, 401, 401, 401, 403, 401]
    assert kept.statuses() == let_in
    assert child.sandboxes()
    assert kept.anonymous.put(kept.upload_url.replace("/abc?", "/abd?")).status_code == 404


def test_a_deleted_keys_open_requests_and_streams_end(server, api, sandbox):
    made = api.post("/v1/keys")
    client = server.client(made["key"])
    attach = client.post(f"{sandbox.path}/commands", cmd=["sleep", "infinity"])["attach"]
    script = "touch begun; sleep infinity"
    with (
        ThreadPoolExecutor() as threads,
        client.stream(attach["url"], params={"token": attach["token"]}) as stream,
    ):
        waiting = threads.submit(Sandbox(client, sandbox.id).sh, script)
        sandbox.sh("until test -e begun; do sleep 0.1; done")
        api.delete(f"/v1/keys/{made['id']}")
        with pytest.raises(httpx.RemoteProtocolError):
            stream.read()
        with refused("unauthenticated"):
            waiting.result()
