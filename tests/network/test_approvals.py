"""A person decides about what a policy holds."""

import json
import subprocess

import pytest
from harness import refused, wait_until
from harness.receiver import Receiver

from .lab import Guest, marker

API = "api.example.com"
REFUNDS = [
    {"host": API, "methods": ["GET"], "action": "allow"},
    {"host": API, "path_prefix": "/v1/refunds", "action": "ask"},
]


def pending(guest, count=1):
    def listed():
        found = guest.api.items("/v1/approvals", sandbox=guest.id)
        return [found] if len(found) == count else None

    return wait_until(listed, f"{count} approvals are pending")[0]


def post(guest, path):
    """Returns the command, and its approval."""
    command = guest.start("curl", "-sS", "-d", "x", f"https://{API}{path}")
    return command, pending(guest)[0]


def decide(api, approval, decision):
    return api.post(f"/v1/approvals/{approval['id']}", decision=decision)


def events(guest, approval):
    found = guest.api.items("/v1/events", sandbox=guest.id, type="approval.*")
    return [event["type"] for event in found if event["data"]["approval_id"] == approval["id"]]


@pytest.mark.smoke
@pytest.mark.extra
def test_a_person_follows_approves_and_denies_on_the_command_line(guest, server, journal):
    guest.set_policy(allow=[API], requests=REFUNDS)
    environment = server.environment(WARREN_URL=server.url, WARREN_API_KEY=guest.api.key)
    following = server.command_line("approvals", "--follow", "--json")
    with subprocess.Popen(following, env=environment, stdout=subprocess.PIPE) as follower:
        try:
            for verb, reply in [("approve", b"served"), ("deny", b"approval_denied")]:
                command, approval = post(guest, "/v1/refunds?amount=5")
                assert json.loads(follower.stdout.readline()) == approval
                listing = server.cli("approvals", env=environment).stdout
                assert f"POST {API}:443/v1/refunds?amount=5" in listing
                server.cli(verb, approval["id"], env=environment)
                command.wait_for_output(reply)
        finally:
            follower.terminate()
    assert len(journal.requests("/v1/refunds")) == 1
    assert events(guest, approval) == ["approval.requested", "approval.decided"]
    with refused("approval_ended"):
        decide(guest.api, approval, "once")


@pytest.mark.extra
def test_always_changes_the_policy_for_that_method_and_path_alone(guest):
    guest.set_policy(allow=[API], requests=REFUNDS)
    command, approval = post(guest, "/v1/refunds/small")
    decide(guest.api, approval, "always")
    command.wait_for_output(b"served")
    assert "served" in guest.get(API, "/v1/refunds/small", method="POST")

    command, approval = post(guest, "/v1/refunds/large")
    command.signal("KILL")
    pending(guest, 0)
    assert events(guest, approval) == ["approval.requested", "approval.cancelled"]


def test_only_a_key_that_owns_the_sandbox_can_decide(guest, server, api):
    guest.set_policy(ask=[API])
    command, approval = post(guest, f"/?token={marker()}")
    for options in {"sandbox": guest.id}, {"role": "viewer"}, {"role": "member"}:
        other = server.client(guest.api.post("/v1/keys", **options)["key"])
        assert other.items("/v1/approvals") == [approval | {"query": None}]
        with refused("forbidden"):
            decide(other, approval, "once")
    assert api.items("/v1/approvals") == []
    with refused("not_found"):
        decide(api, approval, "once")
    decide(guest.api, approval, "once")
    command.wait_for_output(b"served")


def test_a_sandboxs_own_key_cannot_loosen_requests_git_or_ask(guest, server):
    grant = {"host": "git.example.com", "repository": "team/app"}
    policy = {"allow": ["*"], "ask": ["*.example.net"], "requests": REFUNDS, "git": [grant]}
    guest.set_policy(**policy)
    own = Guest(guest)
    own.api = server.client(guest.api.post("/v1/keys", sandbox=guest.id)["key"])
    for change in [
        {"ask": []},
        {"allow": ["*", "a.example.net"]},
        {"requests": []},
        {"requests": [{"host": API, "action": "allow"}, *REFUNDS]},
        {"git": []},
        {"git": [grant | {"push": ["refs/heads/*"]}]},
    ]:
        with refused("forbidden"):
            own.set_policy(**policy | change)
    own.set_policy(**policy | {"requests": [{"host": API, "action": "deny"}, *REFUNDS]})


def test_a_request_that_nobody_answers_expires(guest, journal):
    guest.set_policy(ask=[API], ask_timeout_s=1)
    assert "approval_expired" in guest.get(API)
    newest = {"sandbox": guest.id, "type": "approval.*", "newest_first": True, "limit": 1}
    wait_until(
        lambda: guest.api.get("/v1/events", **newest)["items"][0]["type"] == "approval.expired",
        "the expiry is an event",
    )
    assert journal.arrivals == []


@pytest.mark.parametrize("ending", ["pause", "rollback", "restart"])
@pytest.mark.extra
def test_a_held_request_is_refused_at_a(api, server, journal, ending):
    guest = Guest(api.create(network={"ask": [API]}, checkpoint_interval_s=0))
    command, approval = post(guest, "/held")
    if ending == "pause":
        guest.pause()
    elif ending == "rollback":
        guest.rollback(guest.checkpoint()["id"])
    else:
        server.restart()
    pending(guest, 0)
    with refused("approval_ended"):
        decide(api, approval, "once")
    assert events(guest, approval) == ["approval.requested", "approval.cancelled"]
    assert journal.arrivals == []

    command, approval = post(guest, "/later")
    decide(api, approval, "once")
    command.wait_for_output(b"served")


@pytest.mark.one_machine("its receiver listens beside the server")
def test_a_webhook_hears_of_a_request_and_approves_it(guest, server):
    guest.set_policy(ask=[API])
    receiver = Receiver()

    def approve(post):
        decide(guest.api, {"id": post.json()["data"]["approval_id"]}, "once")
        return 200

    receiver.answer = approve
    try:
        with server.restarted_with("--allow-internal", "127.0.0.1/32"):
            hook = guest.api.post("/v1/webhooks", url=receiver.url, types=["approval.requested"])
            assert "served" in guest.get(API)
            guest.api.delete(f"/v1/webhooks/{hook['id']}")
    finally:
        receiver.close()
