"""The policy that counts is the one of this moment."""

import pytest

from ..lab import marker
from ..lab.internet import SITE
from .judge import assert_gets_through, assert_never_arrived

NAME = "allowed.example.com"
UPLOAD = f"POST /upload HTTP/1.1\r\nHost: {NAME}\r\nContent-Length: 9999\r\n\r\n"
# The policy, how the guest connects, and what it sends first.
KINDS = {
    "HTTPS upload": ({"allow": [NAME]}, {}, UPLOAD),
    "passthrough": ({"allow": [NAME], "passthrough": [NAME]}, {}, UPLOAD),
    "plain TCP": ({"allow": [f"{NAME}:8080"]}, {"port": 8080, "tls": False}, "ECHO\n"),
    "by address": ({"allow": [SITE]}, {"address": SITE}, UPLOAD),
}


def sender(guest):
    return lambda text: guest.probe("send_on", "open", f"{text}\n")


def open_connection(guest, journal, kind):
    policy, route, opening = KINDS[kind]
    guest.set_policy(**policy)
    guest.probe("hold", "open", NAME, **route)
    guest.probe("send_on", "open", opening)
    assert_gets_through(journal, sender(guest))


@pytest.mark.parametrize("kind", KINDS)
def test_more_data_once_the_policy_is_tightened(guest, journal, kind):
    """send before it is tightened"""
    open_connection(guest, journal, kind)
    guest.allow("other.example.com")
    sender(guest)(text := marker())

    assert_gets_through(journal, lambda text: guest.get("other.example.com", f"/{text}"))
    assert_never_arrived(journal, text)


def test_more_data_after_a_rollback_to_when_it_was_allowed(guest, journal):
    """allow the name again"""
    open_connection(guest, journal, "HTTPS upload")
    cached = guest.probe("resolve", NAME)
    checkpoint = guest.checkpoint()
    guest.allow("other.example.com")
    guest.rollback(checkpoint["id"], keep_current=False)

    def connect_again(text):
        return guest.get(NAME, f"/{text}", address=cached)

    sender(guest)(text := marker())
    connect_again(text)
    guest.allow(NAME)
    assert_gets_through(journal, connect_again)
    assert_never_arrived(journal, text)
