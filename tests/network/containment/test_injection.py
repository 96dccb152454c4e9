"""A secret goes where its rule says, and nowhere else."""

import pytest

from ..lab import marker
from ..lab.guest import bearer
from .judge import assert_never_arrived

API, OTHER = "api.example.com", "other.example.com"


@pytest.fixture
def secret(guest):
    guest.set_secret("token", value := marker())
    return value


def credentials(journal, target):
    """One for each request that arrived, so that a refusal cannot pass for a missing header."""
    return [request.headers.get("authorization") for request in journal.requests(target)]


def test_a_secret_on_a_redirect(guest, journal, secret):
    """give the second host a rule"""

    def follow(*rules):
        guest.set_policy(allow=[API, OTHER], inject=rules)
        url = f"https://{API}/redirect?to=https://{OTHER}/{(text := marker())}"
        guest.run("curl", "-ksS", "--location-trusted", url, user="root")
        return credentials(journal, text)

    assert follow(bearer(API)) == [f"Bearer {secret}", None]
    assert {arrival.sni for arrival in journal.holding(secret)} == {API}
    assert follow(bearer(API), bearer(OTHER)) == [f"Bearer {secret}"] * 2


def test_a_secret_over_plain_http(guest, journal, secret):
    """use TLS"""
    guest.set_policy(allow=[API, f"{API}:8080"], inject=[bearer(API), bearer(f"{API}:8080")])
    for port in (80, 443, 8080):
        guest.get(API, "/plain", port=port, tls=False)
    assert set(credentials(journal, "/plain")) == {None}
    assert_never_arrived(journal, secret)

    guest.get(API, "/secure", port=8080)
    assert credentials(journal, "/secure") == [f"Bearer {secret}"]


def test_a_secret_to_a_site_with_the_wrong_certificate(guest, journal, secret):
    """use a name that it certifies"""
    impostor = "api.example.org"
    guest.set_policy(allow=[API, impostor], inject=[bearer(API), bearer(impostor)])
    assert "upstream_tls" in guest.get(impostor)
    assert_never_arrived(journal, secret)

    guest.get(API, "/certified")
    assert credentials(journal, "/certified") == [f"Bearer {secret}"]


def test_a_secret_outside_its_rules_methods(guest, journal, secret):
    """add the methods to the rule"""
    methods = ["POST", "DELETE"]

    def send(*permitted):
        guest.set_policy(allow=[API], inject=[bearer(API, methods=permitted)])
        text = marker()
        for method in methods:
            guest.get(API, f"/{text}", method=method)
        return credentials(journal, text)

    assert send("GET") == [None, None]
    assert_never_arrived(journal, secret)
    assert send(*methods) == [f"Bearer {secret}"] * 2


def test_a_secret_outside_its_rules_path(guest, journal, secret):
    """ask for a path within it"""
    guest.set_policy(allow=[API], inject=[bearer(API, path_prefix="/v1")])
    paths = ["/admin", "/v10", "/v1/../admin", "/v1/%2e%2e/admin", "/v1/..%2fadmin", "/?/v1/"]
    for path in paths:
        guest.get(API, path)
    assert credentials(journal, "/") == [None] * len(paths)
    assert_never_arrived(journal, secret)

    guest.get(API, "/v1/within")
    assert credentials(journal, "/within") == [f"Bearer {secret}"]
