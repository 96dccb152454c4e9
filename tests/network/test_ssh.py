"""Plain `ssh` and `scp` in a guest that has no key, against a real OpenSSH server.

containment/test_ssh_logins.py has the refusals of host keys and of forwarding.
"""

import os

import pytest
from harness import MIB

from .lab.ssh import Key, SshServer

HOST = SshServer.host


@pytest.fixture(scope="module")
def sshd(internet):
    with SshServer(internet) as sshd:
        yield sshd


def permit(guest, sshd, **keys):
    guest.set_policy(allow=[sshd.address], inject=[sshd.rule(guest, **keys)])


def test_a_command_runs_as_the_rules_user_with_its_input_outputs_and_status(guest, sshd):
    permit(guest, sshd)
    remote = "echo $USER; tr a-z A-Z; echo problem >&2; exit 7"
    result = guest.exec("sh", "-c", f"echo input | ssh somebody@{HOST} '{remote}'")
    assert (result["stdout"], result["stderr"]) == ("git\nINPUT\n", "problem\n")
    assert result["exit_code"] == 7


def test_scp_copies_a_file_larger_than_the_window_both_ways(guest, sshd):
    permit(guest, sshd)
    guest.write("/tmp/sent", content := os.urandom(2 * MIB))
    copy = sshd.folder / "copy"
    guest.sh(f"scp /tmp/sent {HOST}:{copy}; scp {HOST}:{copy} /tmp/returned")
    assert copy.read_bytes() == content
    assert guest.read("/tmp/returned") == content


@pytest.mark.parametrize("form", ["RFC4716", "PEM"], ids=["openssh", "pem"])
def test_an_rsa_key_logs_in_at_a_host_pinned_by_its_second_key(guest, sshd, form):
    key = sshd.new_key("rsa", "-b", "2048", "-m", form)
    permit(guest, sshd, key=key, pinned=sshd.host_keys["ecdsa"])
    sshd.clear_log()
    assert guest.run("ssh", "-n", HOST, "echo in") == "in"
    [login] = [line for line in sshd.log().splitlines() if line.startswith("Accepted publickey")]
    assert " RSA " in login


def test_ssh_prints_why_when_the_host_refuses_the_key(guest, sshd):
    permit(guest, sshd, key=Key(sshd.folder))
    result = guest.exec("ssh", "-n", HOST, "true")
    assert result["exit_code"] == 255 and "the host refused secret ssh" in result["stderr"], result

    permit(guest, sshd)
    guest.run("ssh", "-n", HOST, "true")
