"""A guest's programs trust the gateway's authority, with no step by the user."""

import shutil
import subprocess
from pathlib import Path

import pytest

API = "api.example.com"
CURL = f"curl -fsS https://{API}/"


def test_sudo_and_a_login_keep_the_variables_that_name_the_authority(guest):
    names = "SSL_CERT_FILE REQUESTS_CA_BUNDLE NODE_EXTRA_CA_CERTS"
    expected = guest.sh(f"printenv {names}")
    assert guest.sh(f"sudo printenv {names}") == expected
    assert guest.sh(f"env -i sh -lc 'printenv {names}'") == expected


@pytest.mark.long
def test_the_authority_outlasts_a_rebuilt_bundle_and_a_boot(api):
    sandbox = api.create(network={"allow": [API]})
    sandbox.sh("rm /etc/ssl/certs/ca-certificates.crt; update-ca-certificates", user="root")
    assert sandbox.sh(f"env -i {CURL}") == "served"
    sandbox.pause(memory=False)
    sandbox.resume()
    assert sandbox.sh(CURL) == "served"


@pytest.mark.extra
@pytest.mark.long
@pytest.mark.host_only
def test_node_trusts_the_authority(api):
    node = shutil.which("node")
    if (
        not node
        or "libnode" in subprocess.run(["ldd", node], capture_output=True, text=True).stdout
    ):
        pytest.skip("the host has no Node in one file, to copy into a guest")
    sandbox = api.create(network={"allow": [API]})
    sandbox.write("node", Path(node).read_bytes())
    sandbox.run("chmod", "+x", "node")
    script = f"https.get('https://{API}/', reply => reply.pipe(process.stdout))"
    assert sandbox.run("./node", "-e", script) == "served"
    distrustful = sandbox.exec("env", "-i", "./node", "-e", script)
    assert "certificate" in distrustful["stderr"]
