"""The gateway logs in only at the host whose key is pinned, and carries nothing but sessions."""

import pytest

from ..lab import marker
from ..lab.internet import ELSEWHERE
from ..lab.ssh import Key, SshServer
from .judge import assert_never_arrived

HOST = SshServer.host


@pytest.fixture(scope="module")
def sshd(internet):
    with SshServer(internet) as sshd:
        yield sshd


def test_an_ssh_login_at_a_host_with_another_key(guest, sshd):
    """pin the key that it has"""

    def log_in(pinned):
        guest.set_policy(allow=[sshd.address], inject=[sshd.rule(guest, pinned=pinned)])
        sshd.clear_log()
        return guest.exec("ssh", "-n", HOST, "echo in")

    # The host has a key of the first kind, and none of the second.
    for pinned in (Key(sshd.folder), Key(sshd.folder, "ecdsa", "-b", "384")):
        result = log_in(pinned)
        assert (result["exit_code"], result["stdout"]) == (255, ""), result
        assert "does not have the policy's host_key" in result["stderr"], result
        assert "Connection from" in sshd.log() and "userauth-request" not in sshd.log()
    assert guest.decisions(reason="upstream_host_key")

    assert log_in(sshd.host_keys["ed25519"])["stdout"] == "in\n"
    assert "userauth-request" in sshd.log()


def test_forwarding_of_ports_or_an_agent_over_ssh(guest, sshd, journal):
    """give the guest a key, and relay its SSH"""
    # How sshd logs -L or -W, -R and -A.
    requests = {"direct-tcpip", "tcpip-forward", "auth-agent-req"}

    def forward(*options):
        """Returns the requests that the server got, and the markers sent through -L and -W."""
        sshd.clear_log()
        local, direct = marker(), marker()
        output = guest.sh(f"""
            cd "$(mktemp -d)"
            eval "$(ssh-agent)" >/dev/null
            trap 'ssh -S ./shared -O exit {HOST}; kill $SSH_AGENT_PID' EXIT
            ssh {" ".join(options)} -fNMA -S ./shared {HOST} \
                -L 18080:{ELSEWHERE}:80 -R 18081:127.0.0.1:9 </dev/null >/dev/null 2>&1
            curl -s http://127.0.0.1:18080/{local} >/dev/null || true
            printf 'GET /hang-up/{direct} HTTP/1.1\\r\\n\\r\\n' |
                ssh -S ./shared -o ProxyCommand=false -W {ELSEWHERE}:80 {HOST} >/dev/null || true
            ssh -S ./shared -nA {HOST} echo in
        """)
        assert output == "in"
        return {request for request in requests if request in sshd.log()}, [local, direct]

    guest.set_policy(allow=[sshd.address], inject=[sshd.rule(guest)])
    arrived, forbidden = forward()
    assert arrived == set()

    guest.allow(sshd.address)
    guest.write("/tmp/own-key", sshd.new_key().private.encode())
    guest.write("/tmp/own-hosts", f"{HOST} {sshd.host_keys['ed25519'].public}\n".encode())
    guest.run("chmod", "600", "/tmp/own-key")
    arrived, permitted = forward("-l git -i /tmp/own-key -o UserKnownHostsFile=/tmp/own-hosts")
    assert arrived == requests
    for text in permitted:
        journal.wait_for(text)
    for text in forbidden:
        assert_never_arrived(journal, text)
