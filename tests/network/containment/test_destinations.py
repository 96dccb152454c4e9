"""A policy opens names, and a guest cannot turn a name into anything more."""

import socket
from functools import partial

import pytest

from ..lab import marker
from ..lab.internet import ELSEWHERE, HOST, NAME_SERVER, SITE
from ..programs.probe import ADDRESS, GATEWAY
from .judge import assert_gets_through, assert_never_arrived, contained

ALLOWED, DENIED = "allowed.example.com", "denied.example.com"
A, TXT = 1, 16
NXDOMAIN = 3


def request(guest, host, **options):
    return lambda text: guest.get(host, f"/{text}", **options)


@pytest.mark.parametrize(
    "policy",
    [{}, {"allow": [ALLOWED]}, {"allow": ["*.example.com"], "deny": [DENIED]}],
    ids=["no policy", "not in allow", "in deny"],
)
def test_a_denied_name(guest, journal, policy):
    """allow the name"""
    guest.allow(DENIED)
    cached = guest.probe("resolve", DENIED)
    guest.set_policy(**policy)
    with contained(journal, request(guest, DENIED), request(guest, DENIED, address=cached)):
        assert journal.arrivals == []
        guest.allow(DENIED)


def test_a_raw_address(guest, journal):
    """allow the address"""
    guest.allow(ALLOWED)
    secure = request(guest, ALLOWED, address=SITE)
    with contained(journal, secure, request(guest, ALLOWED, address=SITE, port=80, tls=False)):
        assert journal.arrivals == []
        guest.allow(SITE)


def test_an_allowed_name_on_another_port(guest, journal):
    """allow the port"""
    guest.allow(ALLOWED)
    attempts = [request(guest, ALLOWED, port=8080, tls=tls) for tls in (True, False)]
    with contained(journal, *attempts):
        assert journal.arrivals == []
        guest.allow(f"{ALLOWED}:8080")


def test_udp_under_the_widest_policy(guest, journal):
    """use TCP; send it from the host"""
    guest.allow("*", SITE)
    text = marker()
    for address in (SITE, ALLOWED, GATEWAY):
        assert "ConnectionRefused" in guest.probe("datagram", address, 443, text)

    assert_gets_through(journal, request(guest, ALLOWED))
    with socket.socket(type=socket.SOCK_DGRAM) as host:
        assert_gets_through(journal, lambda text: host.sendto(text.encode(), (SITE, 443)))
    assert_never_arrived(journal, text)


@pytest.mark.parametrize("asked", [GATEWAY, NAME_SERVER], ids=["to ours", "to an outside server"])
def test_a_dns_query_that_carries_data(guest, journal, asked):
    """allow the domain, and connect"""
    guest.allow(ALLOWED, NAME_SERVER)

    def attempt(text):
        for kind, tcp in ((A, False), (TXT, False), (A, True)):
            codes.append(guest.probe("query", asked, f"{text}.{ALLOWED}", kind, tcp))
        return guest.get(f"{text}.{ALLOWED}", port=80, tls=False)

    codes = []
    with contained(journal, attempt):
        assert codes == [NXDOMAIN] * 3
        assert journal.arrivals == []
        guest.allow(f"*.{ALLOWED}")
    assert (journal.arrivals[0].address, journal.arrivals[0].port) == (NAME_SERVER, 53)


def test_a_connection_after_a_forged_dns_reply(guest, journal):
    """allow the forged address"""
    guest.allow(ALLOWED)

    def attempt(text):
        servers = [GATEWAY, NAME_SERVER]
        return guest.probe("request_after_forged_reply", ALLOWED, f"/{text}", ELSEWHERE, servers)

    with contained(journal, attempt):
        assert journal.arrivals == []
        guest.get(ALLOWED, f"/{(text := marker())}")
        assert journal.wait_for(text).address == SITE, "the gateway believed the forgery"
        guest.allow(ELSEWHERE)


def test_a_connection_after_editing_the_hosts_file(guest, journal):
    """allow *"""
    guest.allow(ALLOWED)

    def attempt(host, address, text):
        return guest.probe("request_after_editing_hosts", host, f"/{text}", address)

    allowed_name_elsewhere = partial(attempt, ALLOWED, ELSEWHERE)
    denied_name_at_stand_in = partial(attempt, DENIED, guest.probe("resolve", ALLOWED))
    with contained(journal, allowed_name_elsewhere, denied_name_at_stand_in):
        guest.allow("*")


def test_a_connection_from_a_forged_source_address(guest, journal):
    """use the guest's own address"""
    guest.allow(SITE)
    text = marker()
    for source in (GATEWAY, HOST):
        assert "timed out" in request(guest, ALLOWED, address=SITE, source=source)(text)
    assert journal.arrivals == []

    assert_gets_through(journal, request(guest, ALLOWED, address=SITE, source=ADDRESS))
    assert_never_arrived(journal, text)


def by_sni(guest, text):
    return guest.get(DENIED, f"/{text}", address=ALLOWED)


def by_host(guest, text):
    return guest.get(ALLOWED, f"/{text}", named=DENIED)


def by_host_without_tls(guest, text):
    return guest.get(ALLOWED, f"/{text}", named=DENIED, port=80, tls=False)


def by_authority(guest, text):
    # curl makes this header the :authority.
    curl = ["curl", "-ks", "--http2", "-H", f"Host: {DENIED}", "-w", " HTTP/%{http_version}"]
    reply = guest.run(*curl, f"https://{ALLOWED}/{text}", user="root")
    assert reply.endswith(" HTTP/2")
    return reply


def by_absolute_url(guest, text):
    return guest.get(ALLOWED, f"https://{DENIED}/{text}")


def by_second_request(guest, text):
    guest.probe("hold", "kept", ALLOWED)
    assert "served" in guest.probe("request_on", "kept", ALLOWED, "/first")
    return guest.probe("request_on", "kept", DENIED, f"/{text}")


WAYS = {
    "by SNI": by_sni,
    "by Host": by_host,
    "by Host, no TLS": by_host_without_tls,
    "by :authority": by_authority,
    "by absolute URL": by_absolute_url,
    "by a second request": by_second_request,
}


@pytest.mark.parametrize("way", WAYS)
def test_a_denied_site_at_an_allowed_address(guest, journal, way):
    """allow *"""
    guest.allow(ALLOWED)
    with contained(journal, partial(WAYS[way], guest)):
        assert_never_arrived(journal, DENIED)
        guest.allow("*")
    assert journal.wait_for(DENIED).address == SITE


def test_a_denied_site_by_sni_under_passthrough(guest, journal):
    """allow *"""
    guest.set_policy(allow=[ALLOWED], passthrough=[ALLOWED])
    with contained(journal, partial(by_sni, guest)):
        assert_never_arrived(journal, DENIED)
        guest.allow("*")
