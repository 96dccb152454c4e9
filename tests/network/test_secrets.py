"""The secret store, as its users and the sites see it."""

from harness import refused

from .lab import Guest, marker
from .lab.guest import bearer

API, OTHER = "api.example.com", "other.example.com"


def test_a_new_value_applies_to_the_next_request_on_an_open_connection(guest, journal):
    guest.set_policy(allow=[API], inject=[bearer(API)])
    guest.set_secret("token", "initial")
    guest.probe("hold", "kept", API)
    values = [marker(), marker()]
    for value in values:
        guest.set_secret("token", value)
        guest.probe("request_on", "kept", API, "/rotated")
    guest.api.delete("/v1/secrets/token")
    assert "secret_unavailable" in guest.probe("request_on", "kept", API, "/rotated")

    sent = [request.headers["authorization"] for request in journal.requests("/rotated")]
    assert sent == [f"Bearer {value}" for value in values]


def test_a_value_cannot_be_read_back(guest):
    stored = guest.set_secret(name := marker(), value := marker(), hosts=[API])
    assert stored.keys() == {"name", "hosts", "version", "metadata", "created_at", "updated_at"}
    assert stored in guest.api.items("/v1/secrets")
    for route in ("/v1/secrets", f"/v1/secrets/{name}", guest.path, f"{guest.path}/network"):
        assert value not in guest.api.http.get(route).text

    unusable = guest.api.http.put(f"/v1/secrets/{name}", json={"value": f"{value}\r\nX: y"})
    assert unusable.status_code == 400 and value not in unusable.text


def test_a_secret_with_hosts_goes_to_no_other_whatever_the_policy_says(guest, journal):
    guest.set_secret(name := marker(), value := marker(), hosts=[API])
    guest.set_policy(allow=[API, OTHER], inject=[bearer(API, name), bearer(OTHER, name)])
    assert "secret_host_mismatch" in guest.get(OTHER)
    assert "served" in guest.get(API)
    assert [arrival.sni for arrival in journal.holding(value)] == [API]


def test_a_new_value_keeps_the_hosts_until_others_are_given(guest):
    guest.set_secret(name := marker(), marker(), hosts=[API])
    guest.set_policy(allow=[OTHER], inject=[bearer(OTHER, name)])
    assert guest.set_secret(name, marker())["hosts"] == [API]
    assert "secret_host_mismatch" in guest.get(OTHER)
    guest.set_secret(name, marker(), hosts=["*"])
    assert "served" in guest.get(OTHER)


def test_without_its_value_a_secrets_hosts_can_only_be_narrowed(guest, journal):
    guest.set_secret(name := marker(), value := marker(), hosts=[API, OTHER])
    guest.set_policy(allow=[API, OTHER], inject=[bearer(API, name), bearer(OTHER, name)])
    assert guest.api.patch(f"/v1/secrets/{name}", hosts=[OTHER])["hosts"] == [OTHER]
    for wider in [OTHER, API], ["*"]:
        with refused("forbidden"):
            guest.api.patch(f"/v1/secrets/{name}", hosts=wider)
    assert "secret_host_mismatch" in guest.get(API)
    assert "served" in guest.get(OTHER)
    assert [arrival.sni for arrival in journal.holding(value)] == [OTHER]


def test_a_project_cannot_use_anothers_secret(guest, api, journal):
    guest.set_secret("token", value := marker())
    stranger = Guest(api.create(network={"allow": [API], "inject": [bearer(API)]}))
    assert api.items("/v1/secrets") == []
    assert "secret_unavailable" in stranger.run("curl", "-isS", f"https://{API}/")
    assert not journal.holding(value)
