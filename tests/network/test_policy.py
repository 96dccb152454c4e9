"""A sandbox's policy, its log, and what becomes of both as the sandbox's life goes on."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import patience, refused

from .lab import Guest, marker

FIRST, SECOND = "first.example.com", "second.example.com"


def reachable(guest):
    return {host for host in (FIRST, SECOND) if "served" in guest.get(host)}


def test_a_sandbox_has_no_network_unless_it_is_created_with_one(api, journal):
    curl = ("curl", "-fsS", f"https://{FIRST}/")
    assert "Could not resolve host" in api.create().exec(*curl)["stderr"]
    assert journal.arrivals == []

    online = api.create(network={"allow": [FIRST]})
    assert online.info()["network"]["allow"] == [FIRST]
    assert online.run(*curl) == "served"


@pytest.mark.parametrize(
    ("policy", "fault"),
    [
        ({"allow": [SECOND, "exa mple.com"]}, "exa mple.com"),
        ({"allow": ["a.*.example.com"]}, "a.*.example.com"),
        ({"allow": ["example.com:65536"]}, "example.com:65536"),
        ({"deny": ["203.0.113.0/33"]}, "203.0.113.0/33"),
        ({"allow": [SECOND], "inject": [{"host": SECOND}]}, "inject[0]"),
        ({"alow": [SECOND]}, "alow"),
    ],
)
def test_a_malformed_policy_is_refused_by_its_entry_and_the_old_one_stays(guest, policy, fault):
    guest.allow(FIRST)
    before = guest.policy()
    for attempt in (lambda: guest.set_policy(**policy), lambda: guest.api.create(network=policy)):
        with refused("invalid_request") as refusal:
            attempt()
        assert refusal.value.response.status_code == 400
        assert fault in refusal.value.detail
    assert guest.policy() == before
    assert reachable(guest) == {FIRST}


def test_a_key_for_one_sandbox_can_only_narrow_its_policy(guest, server):
    limited = server.client(guest.api.post("/v1/keys", sandbox=guest.id)["key"])
    route = f"{guest.path}/network"
    guest.allow(FIRST, SECOND)
    limited.request("PUT", route, json={"allow": [FIRST]})

    stealing = {"allow": [FIRST], "inject": [{"host": FIRST, "value": "${secret:token}"}]}
    for wider in ({"allow": [FIRST, SECOND]}, {"allow": ["*"]}, stealing):
        assert limited.http.put(route, json=wider).status_code == 403
    assert limited.http.put("/v1/secrets/token", json={"value": "x"}).status_code == 403
    assert reachable(guest) == {FIRST}


def test_a_refusal_tells_the_guest_and_the_log_which_entry_it_needs(guest):
    guest.allow(host := f"{marker()}.example.com")
    reply = guest.get(host, port=8080).lower()
    assert reply.startswith("http/1.1 403") and f"warren-allow: {host}:8080\r\n" in reply
    guest.get(host)

    refusal, permission = guest.decisions(kind="connection", host=host)
    needed = {"port": 8080, "allowed": False, "reason": "not_allowed", "allow": f"{host}:8080"}
    assert refusal.items() >= needed.items()
    assert permission.items() >= {"port": 443, "allowed": True, "rule": host}.items()


def test_a_reader_of_the_log_can_wait_for_the_next_decision(guest):
    route = f"{guest.path}/network/log"
    page = guest.api.get(route)
    while page["items"]:
        page = guest.api.get(route, cursor=page["next_cursor"])
    waiting = {"params": {"cursor": page["next_cursor"]}, "headers": {"Prefer": "wait=100"}}
    with ThreadPoolExecutor() as pool:
        following = pool.submit(guest.api.request, "GET", route, **waiting)
        guest.probe("resolve", host := f"{marker()}.example.com")
        first = following.result(patience()).json()["items"][0]
    assert (first["kind"], first["host"], first["allowed"]) == ("dns", host, False)


@pytest.mark.extra
def test_a_fork_inherits_the_current_policy_unless_it_is_given_its_own(guest):
    guest.allow(FIRST)
    cached = guest.probe("resolve", FIRST)
    checkpoint = guest.checkpoint()["id"]
    guest.allow(SECOND)
    heir = Guest(*guest.fork(checkpoint=checkpoint))
    own = Guest(*guest.fork(checkpoint=checkpoint, network={"allow": [FIRST]}))
    stranger = Guest(guest.api.create(checkpoint=checkpoint))
    guest.allow(FIRST, SECOND)

    assert [reachable(it) for it in (heir, own, stranger)] == [{SECOND}, {FIRST}, set()]
    assert "served" in own.get(FIRST, address=cached)
    for sandbox in (heir, own, stranger):
        sandbox.delete()


def test_a_rollback_keeps_the_current_policy(guest):
    guest.allow(FIRST)
    checkpoint = guest.checkpoint()
    guest.allow(SECOND)
    guest.rollback(checkpoint["id"], keep_current=False)
    assert guest.policy()["allow"] == [SECOND]
    assert reachable(guest) == {SECOND}


@pytest.mark.smoke
@pytest.mark.extra
def test_a_cached_address_works_after_a_pause_and_a_restart_of_the_server(guest, server, journal):
    guest.allow(host := f"{marker()}.example.com")
    cached = guest.probe("resolve", host)
    guest.pause()
    guest.allow(host, SECOND)
    assert guest.decisions(host=host) and guest.info()["state"] == "paused"
    server.stop()
    server.start()
    guest.resume()

    # This name would take the cached address, were that forgotten.
    assert guest.run("curl", "-fsS", f"https://{SECOND}/") == "served"
    assert "served" in guest.get(host, "/cached", address=cached)
    assert journal.wait_for("/cached").sni == host
    assert reachable(guest) == {SECOND}


def test_an_adopted_vm_keeps_its_policy_and_its_addresses(guest, server):
    guest.allow(FIRST)
    cached, vm = guest.probe("resolve", FIRST), server.vm_of(guest)
    server.kill()
    server.start()
    assert "served" in guest.get(FIRST, address=cached)
    assert reachable(guest) == {FIRST}
    assert server.vm_of(guest) == vm


def test_a_policy_is_replaced_only_if_it_is_as_it_was_read(api, sandbox):
    path = f"{sandbox.path}/network"
    stale = {"If-Match": api.request("GET", path).headers["ETag"]}
    api.request("PUT", path, headers=stale, json={"allow": ["one.example.com"]})
    with refused("precondition_failed"):
        api.request("PUT", path, headers=stale, json={"allow": ["two.example.com"]})
    assert api.get(path)["allow"] == ["one.example.com"]


def test_the_log_and_its_cursor_last_across_a_restart(api, server):
    guest = Guest(api.create())
    guest.exec("getent", "ahostsv4", "before.example.com")
    route = f"{guest.path}/network/log"
    before = api.get(route)
    server.restart()
    guest.exec("getent", "ahostsv4", "after.example.com")
    guest.pause()
    server.restart()

    after = api.get(route, cursor=before["next_cursor"])
    assert {item["host"] for item in before["items"]} == {"before.example.com"}
    assert {item["host"] for item in after["items"]} == {"after.example.com"}
    assert (guest.decisions(), after["missed"]) == (before["items"] + after["items"], 0)
