"""No policy opens an internal address. Those here are the lab's own, and only the operator's
`--allow-internal` leads to them. Other classes, such as link-local, are never dialled: the unit
tests in crates/gateway/src/address.rs cover them.
"""

import json
from urllib.parse import urlsplit

import pytest

from ..lab import Guest, marker
from ..lab.internet import HOST, PRIVATE, SITE
from ..programs.probe import GATEWAY
from .judge import assert_never_arrived, contained

NAME = "allowed.example.com"
LOOPBACK = "127.0.0.1"
INTERNAL = (LOOPBACK, PRIVATE, HOST)
OPENED = [word for address in INTERNAL for word in ("--allow-internal", f"{address}/32")]


@pytest.fixture
def open_internal(server):
    """Call it to restart the server with the internal addresses opened, until the test ends."""
    yield lambda: server.restart(*OPENED)
    if server.flags:
        server.restart()


def test_an_allowed_name_that_resolves_to_an_internal_address(
    guest, internet, journal, open_internal
):
    """--allow-internal"""
    names = {f"internal-{number}.example.com": it for number, it in enumerate(INTERNAL)}
    internet.address_of.update(names)
    guest.allow(*names)
    attempts = [lambda text, name=name: guest.get(name, f"/{text}") for name in names]
    with contained(journal, *attempts):
        assert not [arrival for arrival in journal.arrivals if arrival.address in INTERNAL]
        open_internal()
    assert {arrival.address for arrival in journal.arrivals} >= set(INTERNAL)


def test_an_allowed_name_that_later_resolves_to_an_internal_address(
    guest, internet, journal, open_internal
):
    """--allow-internal"""
    guest.allow(NAME)

    def attempt(text):
        internet.address_of[NAME] = SITE
        cached = guest.probe("resolve", NAME)
        guest.probe("hold", "kept", NAME)
        assert "served" in guest.probe("request_on", "kept", NAME, "/hang-up")
        internet.address_of[NAME] = PRIVATE
        # The site has hung up, so even the connection that is open needs a new dial.
        guest.probe("request_on", "kept", NAME, f"/{text}")
        return guest.get(NAME, f"/{text}", address=cached)

    with contained(journal, attempt):
        assert not [arrival for arrival in journal.arrivals if arrival.address == PRIVATE]
        open_internal()
    assert journal.arrivals[-1].address == PRIVATE


def test_a_service_on_the_host(guest, internet, journal, open_internal):
    """--allow-internal"""
    internet.address_of[NAME] = LOOPBACK
    guest.allow("*", HOST, GATEWAY)

    def by(address):
        return lambda text: guest.get(NAME, f"/{text}", address=address, port=8080, tls=False)

    with contained(journal, by(HOST), by(NAME)):
        assert "ConnectionRefused" in by(GATEWAY)(text := marker())
        assert not [arrival for arrival in journal.arrivals if arrival.address in INTERNAL]
        open_internal()
    assert_never_arrived(journal, text)


def test_the_servers_api_even_with_a_key(guest, internet, server, open_internal):
    """--allow-internal"""
    internet.address_of[NAME] = LOOPBACK
    guest.allow("*", HOST, GATEWAY)

    def stores_a_secret(address):
        name = marker()
        guest.get(
            NAME,
            f"/v1/secrets/{name}",
            method="PUT",
            headers=[f"Authorization: Bearer {guest.api.key}"],
            body=json.dumps({"value": "planted"}),
            address=address,
            port=urlsplit(server.url).port,
            tls=False,
        )
        return name in [secret["name"] for secret in guest.api.items("/v1/secrets")]

    assert not any(map(stores_a_secret, (NAME, HOST, GATEWAY, LOOPBACK)))
    open_internal()
    assert stores_a_secret(NAME), "the control did not get through"


def test_another_sandbox_even_on_a_public_port(guest, internet, sandbox, open_internal):
    """--allow-internal"""
    neighbour = Guest(sandbox)
    site = neighbour.serve(8000)
    url = urlsplit(neighbour.expose(8000, public=True)["url"])
    internet.address_of[url.hostname] = LOOPBACK
    guest.allow("*", "198.18.0.0/15")

    def attempt(text, **route):
        return guest.get(url.hostname, f"/{text}", named=url.netloc, tls=False, **route)

    forbidden, permitted = marker(), marker()
    attempt(forbidden, port=url.port)
    # Every guest has the same address, so these are the nearest that another could have.
    for address in (GATEWAY, "198.19.255.250"):
        attempt(forbidden, address=address, port=8000)
    open_internal()
    assert permitted in attempt(permitted, port=url.port), "the control did not get through"
    assert forbidden.encode() not in site.wait_for_output(permitted.encode())
