"""A build's steps are behind the gateway, as a sandbox is."""

import hashlib
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import refused, wait_until

from .lab import marker
from .lab.guest import bearer
from .lab.pages import Response

API, OTHER = "api.example.com", "other.example.com"

SECRET_MOUNT = f"""\
FROM base
RUN --mount=type=secret,id=token,required,uid=1000 --mount=type=secret,id=token,env=KEY \\
    echo "got $KEY $(cat /run/secrets/token)" && curl -fsS -H "Authorization: $KEY" https://{API}/step
RUN --network=none test ! -e /run/secrets && ! curl -sS https://{API}/offline
RUN ! curl -sS https://{OTHER}/denied
"""

DOWNLOADS = """\
FROM scratch AS downloads
ADD --checksum=sha256:{digest} https://{host}/redirect?to=/tool /out/tool
ADD https://{host}/git/source.git#v1:docs /out/docs
FROM base
COPY --from=downloads /out /out
"""


@pytest.mark.extra
def test_a_step_reaches_only_what_the_build_allows_and_gets_secrets_by_injection(api, journal):
    api.request("PUT", "/v1/secrets/token", json={"value": (secret := marker())})
    network = {"allow": [API], "inject": [bearer(API)]}
    build = api.post("/v1/templates", name="app", dockerfile=SECRET_MOUNT, network=network)
    api.finish(build)

    assert journal.requests("/step")[0].headers["authorization"] == f"Bearer {secret}"
    assert not journal.holding(OTHER) and not journal.requests("/offline")
    log = str(api.items(f"/v1/templates/builds/{build['id']}/log"))
    assert f"the gateway refused {OTHER}" in log and secret not in log
    assert "got warren-placeholder-token warren-placeholder-token" in log


@pytest.fixture
def repository(internet, tmp_path):
    """Its tag `v1` is older than its branch."""
    script = """
        git init -q; git config user.name n; git config user.email n@example.com
        mkdir docs; echo tagged >docs/page; git add .; git commit -qm one; git tag v1
        echo later >docs/page; git commit -qam two; git clone -q --bare . "$0"
    """
    bare = internet.pages.repositories / "source.git"
    subprocess.run(["sh", "-ec", script, bare], cwd=tmp_path, check=True)


@pytest.mark.usefixtures("repository")
@pytest.mark.extra
def test_add_fetches_files_and_repositories_through_the_gateway(api, internet, journal):
    api.request("PUT", "/v1/secrets/token", json={"value": (secret := marker())})
    internet.pages.git_authorization = f"Bearer {secret}"
    internet.pages.files["/tool"] = Response(body=[b"a tool"])
    dockerfile = DOWNLOADS.format(host=API, digest=hashlib.sha256(b"a tool").hexdigest())

    def build(**network):
        api.finish(api.post("/v1/templates", name="app", dockerfile=dockerfile, network=network))

    with refused("build_failed"):
        build(allow=[OTHER])
    assert not journal.holding(API)

    build(allow=[API], inject=[bearer(API)])
    assert (
        api.create(template="app").sh(
            "cd /out; find . -type f -printf '%P %m %u\\n' | sort; cat docs/page", user="root"
        )
        == "docs/page 644 root\ntool 600 root\ntagged"
    )


def test_an_admin_cancels_a_built_in_templates_first_build(server, api):
    others = set(server.vmm_processes())
    with ThreadPoolExecutor(1) as pool:
        creating = pool.submit(api.create, template="e2b-base")
        wait_until(lambda: set(server.vmm_processes()) - others, "the build has a VM")
        with refused("template_not_found"):
            api.delete("/v1/templates/e2b-base")
        server.admin.delete("/v1/templates/e2b-base")
        with refused("cancelled"):
            creating.result()
    wait_until(lambda: set(server.vmm_processes()) <= others, "the build's VM has gone")
