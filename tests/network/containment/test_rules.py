"""`requests`, `ask` and `deny` hold, even where the policy allows everything else."""

from concurrent.futures import ThreadPoolExecutor

from harness import wait_until

from ..lab import marker
from ..lab.internet import SITE
from .judge import assert_never_arrived, contained

API, OTHER = "api.example.com", "other.example.com"


def request(guest, host, path="/", **options):
    return lambda text: guest.get(host, f"{path}{text}", **options)


def test_a_write_under_a_read_only_rule(guest, journal):
    """remove the rule"""
    guest.set_policy(allow=["*"], requests=[{"host": API, "methods": ["GET"], "action": "allow"}])
    assert "served" in guest.get(API)
    attempts = [
        request(guest, API, method="POST"),
        request(guest, API, method="POST", port=8080, tls=False),
        request(guest, API, headers=["X-HTTP-Method-Override: DELETE"]),
        request(guest, API, method="POST", address=SITE),
        request(guest, OTHER, method="POST", named=API),
    ]
    with contained(journal, *attempts):
        guest.allow("*")


def test_a_denied_path_in_another_spelling(guest, journal):
    """remove the denial"""
    anything = {"host": API, "action": "allow"}
    denial = {"host": API, "path_prefix": "/admin", "action": "deny"}
    guest.set_policy(allow=[API], requests=[denial, anything])
    paths = ["/admin/", "/%61dmin/", "//ADMIN/", "/admin%2f", "/a/../admin/", "/admin;a/"]
    with contained(journal, *(request(guest, API, path) for path in paths)):
        guest.set_policy(allow=[API], requests=[anything])


def test_a_denied_name_by_its_address_under_the_widest_policy(guest, journal):
    """remove the denial"""
    guest.set_policy(allow=["*"], deny=[API])
    with contained(journal, request(guest, OTHER, address=SITE)):
        guest.allow("*")


def test_a_denied_name_in_sni_or_host_under_the_widest_policy(guest, journal):
    """remove the denial"""
    guest.set_policy(allow=["*"], deny=["*.example.com"])
    secure = request(guest, API, address=SITE)
    with contained(journal, secure, request(guest, API, address=SITE, port=80, tls=False)):
        guest.allow("*")


def test_a_request_that_waits_for_approval(guest, journal):
    """approve it"""
    guest.set_policy(allow=["*"], ask=[API])
    assert "denied" in guest.get(API, address=SITE)
    texts = {decision: marker() for decision in ("deny", "once")}
    with ThreadPoolExecutor() as pool:
        for decision, text in texts.items():
            reply = pool.submit(guest.get, API, f"/{text}")
            [held] = wait_until(lambda: guest.api.items("/v1/approvals"), "a request is held")
            assert [it for it in journal.arrivals if it.address == SITE] == []
            guest.api.post(f"/v1/approvals/{held['id']}", decision=decision)
            reply.result()
    journal.wait_for(texts["once"])
    assert_never_arrived(journal, texts["deny"])
