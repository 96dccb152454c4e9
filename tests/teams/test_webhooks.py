"""Deliveries, to a receiver on loopback."""

import base64
import hashlib
import threading

import pytest
from harness import patience, refused, wait_until

from . import load
from .conftest import PLAIN

pytestmark = pytest.mark.host_only


@pytest.mark.extra
def test_no_kill_loses_or_repeats_an_event_for_a_reader_or_a_receiver(
    server, api, receiver, seed, full
):
    def kill_and_start(_):
        server.kill()
        server.start(*server.flags)

    load.run(api, receiver, kill_and_start, seed, kills=30 if full else 4)


def test_a_receiver_that_fails_is_retried_in_order_and_one_that_hangs_delays_no_other(
    api, receiver, cli
):
    is_mended = threading.Event()

    def answer(post):
        if post.path == "/hanging":
            is_mended.wait(patience())
        return 503 if post.path == "/failing" and not is_mended.is_set() else 200

    def names(path):
        return [it.json()["data"]["name"] for it in receiver.accepted if it.path == path]

    receiver.answer = answer
    try:
        for path in ("/hanging", "/failing", "/sound"):
            cli("webhook", "create", receiver.url + path, "--type", "key.created")
        for name in "abc":
            api.delete(f"/v1/keys/{api.post('/v1/keys', name=name)['id']}")
        wait_until(lambda: names("/sound") == list("abc"), "the sound one has them all")
        wait_until(lambda: "answered 503" in cli("webhook", "ls").stdout, "the failure is shown")
        assert names("/hanging") == names("/failing") == []
    finally:
        is_mended.set()
    wait_until(lambda: names("/failing") == list("abc"), "the mended one has them all")
    wait_until(lambda: "answered 503" not in cli("webhook", "ls").stdout, "the failure is cleared")


def test_an_internal_address_is_refused_when_it_is_given_and_at_each_delivery(
    server, api, receiver
):
    assert "secret" in api.post("/v1/webhooks", url=receiver.url)
    assert "secret" not in api.items("/v1/webhooks")[0]
    server.kill()
    server.start()
    for url in [receiver.url, receiver.url.replace("http:", "https:"), "file:///etc/passwd"]:
        with refused("invalid_request"):
            api.post("/v1/webhooks", url=url)
    key = api.post("/v1/keys")["id"]
    wait_until(lambda: api.items("/v1/webhooks")[0]["failure"], "the delivery has failed")
    assert not any(key.encode() in post.body for post in receiver.accepted)


def test_e2bs_lifecycle_events_and_webhooks(api, receiver):
    api.http.headers["X-API-Key"] = api.key
    kinds = [f"sandbox.lifecycle.{it}" for it in ("created", "paused", "killed")]
    hook = api.post(
        "/events/webhooks", name="mine", url=receiver.url, events=kinds, signatureSecret="salt"
    )
    assert api.get("/events/webhooks") == [hook]
    sandbox = api.create(metadata={"job": "7"}, **PLAIN)
    sandbox.pause()
    sandbox.delete()

    listed = api.get(f"/events/sandboxes/{sandbox.id}", orderAsc=True)
    assert [it["type"] for it in listed] == kinds
    wait_until(lambda: len(receiver.accepted) == 3, "all are delivered")
    for post, event in zip(receiver.accepted, listed, strict=True):
        digest = base64.b64encode(hashlib.sha256(b"salt" + post.body).digest())
        assert post.headers["e2b-signature"] == digest.decode().rstrip("=")
        assert (post.json()["id"], post.json()["sandbox_id"]) == (event["id"], sandbox.id)
        assert post.json()["event_data"]["sandbox_metadata"] == {"job": "7"}
