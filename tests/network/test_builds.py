"""A build's steps are behind the gateway, as a sandbox is."""

from .lab import marker
from .lab.guest import bearer

API, OTHER = "api.example.com", "other.example.com"


def test_a_step_reaches_only_what_the_build_allows_and_gets_secrets_by_injection(api, journal):
    api.request("PUT", "/v1/secrets/token", json={"value": (secret := marker())})
    dockerfile = f"FROM base\nRUN curl -fsS https://{API}/step && ! curl -sS https://{OTHER}/denied"
    network = {"allow": [API], "inject": [bearer(API)]}
    build = api.post("/v1/templates", name="app", dockerfile=dockerfile, network=network)
    api.finish(build)

    assert journal.requests("/step")[0].headers["authorization"] == f"Bearer {secret}"
    assert not journal.holding(OTHER)
    log = str(api.items(f"/v1/templates/builds/{build['id']}/log"))
    assert f"the gateway refused {OTHER}" in log and secret not in log
