"""A site echoes a secret to a guest, which keeps all that it gets. No trace of the secret may be
found afterwards. Each echo is followed by a decoy, which only the site knew and which must be.

The same guest also uses an AWS key, a password and an SSH key, which are looked for in each of the
encodings that the gateway scrubs.
"""

import base64
import json
import re
import secrets
from dataclasses import dataclass
from itertools import chain

import pytest

from ..lab import Guest, aws, marker
from ..lab.guest import bearer
from ..lab.pages import ESCAPES
from ..lab.ssh import Key, SshServer
from . import search

API = "api.example.com"
FORMS = ("plain", "header", "split", "gzipped")


def fragments(value: bytes) -> set[bytes]:
    """Pieces of a value, and of base64 that holds it at any offset, which no escaping changes."""
    texts = [base64.b64encode(value[skipped:])[:-4] for skipped in range(3)]
    runs = {run for text in (value, *texts) for run in re.findall(rb"[A-Za-z0-9]{10,20}", text)}
    return runs | {value}


@dataclass
class Keys:
    secrets: list[bytes]
    # Of the same shape as the secrets, and sent to the guest in the same encodings.
    decoys: list[bytes]

    def found_in(self, blocks):
        pieces = {piece: it for it in self.secrets + self.decoys for piece in fragments(it)}
        found = set()
        for block in blocks:
            found.update([it for piece, it in pieces.items() if it not in found and piece in block])
        return found


def use_aws_key(guest, internet):
    account = aws.Account(guest)
    guest.set_policy(allow=[API], inject=[account.rule(API, "s3", "sqs")])
    decoys = {f"/reflect/x-amz-security-token/{escape}": aws.new_secret() for escape in ESCAPES}
    internet.pages.decoys |= decoys
    for path in decoys:
        guest.get(API, path, headers=[aws.placeholder_signature("sqs")])
        # As S3 does when it explains an error.
        guest.get(API, f"{path}?status=403", headers=[aws.placeholder_signature("s3")])
    key = "$AWS_ACCESS_KEY_ID:$AWS_SECRET_ACCESS_KEY"
    curl = f"curl -kfsS --aws-sigv4 aws:amz:{aws.REGION}:sqs -u {key}"
    guest.sh(" ".join([curl, *(f"https://{API}{path}" for path in decoys)]))
    requests = internet.journal.requests("/reflect/x-amz-security-token/")
    assert [account.has_signed(request) for request in requests] == [True] * 3 * len(decoys)
    secret_values = [account.secret.encode(), account.token.encode()]
    return Keys(secret_values, [decoy.encode() for decoy in decoys.values()])


def use_password(guest, internet):
    def basic(password):
        return base64.b64encode(f"robot:{password}".encode()).decode()

    guest.set_secret("password", password := aws.new_secret())
    rule = {"host": API, "basic": {"user": "robot", "secret": "password"}}
    guest.set_policy(allow=[API], inject=[rule])
    decoys = {f"/reflect/authorization/{escape}": aws.new_secret() for escape in ESCAPES}
    for path, decoy in decoys.items():
        internet.pages.decoys[path] = basic(decoy)
        guest.get(API, path)
        [request] = internet.journal.requests(path)
        assert request.headers["authorization"] == f"Basic {basic(password)}"
    return Keys([password.encode()], [decoy.encode() for decoy in decoys.values()])


def use_ssh_key(guest, internet):
    with SshServer(internet) as sshd:
        decoy = Key(sshd.folder)
        guest.set_policy(allow=[sshd.address], inject=[sshd.rule(guest)])
        guest.sh(f"ssh -n {sshd.host} cat {decoy.path} >/root/key; sync", user="root")
        # A checkpoint stores a page that equals a block of the disk only once, so this one differs.
        guest.sh("(echo copy; cat /root/key) >/dev/shm/key", user="root")
        return Keys([sshd.key.seed], [decoy.seed])


@dataclass
class Echo:
    guest: Guest
    secret_name: str
    secret: str
    decoys: set[str]
    replies: list[str]
    decisions: list[dict]
    checkpoint: str
    keys: dict[str, Keys]

    def assert_only(self, controls, blocks):
        found = search.found_in(blocks, [self.secret, *controls])
        assert self.secret not in found, "the secret is there"
        assert found == set(controls), "the search missed a control"


@pytest.fixture(scope="module")
def echo(server, internet):
    api = server.new_project()
    guest = Guest(api.create(checkpoint_interval_s=0, undo=False)).start_probe()
    name, secret = marker(), secrets.token_hex(16)
    decoys = {form: secrets.token_hex(16) for form in FORMS}
    internet.pages.decoys |= decoys
    guest.set_secret(name, secret)
    guest.set_policy(allow=[API], inject=[bearer(API, name, env="API_TOKEN")])

    replies = [guest.get(API, f"/echo/{form}") for form in FORMS]
    # HTTP/2 has code of its own, and its own lines in the server's log.
    guest.run("curl", "-kfisS", "--http2", *(f"https://{API}/echo/{form}" for form in FORMS))
    sent = [request.headers["authorization"] for request in internet.journal.requests("/echo/")]
    assert sent == [f"Bearer {secret}"] * 2 * len(FORMS)
    keys = {"aws": use_aws_key(guest, internet), "basic": use_password(guest, internet)}
    if SshServer.is_installed():
        keys["ssh"] = use_ssh_key(guest, internet)
    guest.probe("save_received", "/root/received")
    decisions, checkpoint = guest.decisions(), guest.checkpoint()["id"]
    yield Echo(guest, name, secret, set(decoys.values()), replies, decisions, checkpoint, keys)
    api.delete_everything()


@pytest.mark.parametrize("form", FORMS)
def test_an_echoed_secret_in_the_reply(echo, internet, form):
    """find a decoy echoed with it"""
    echo.assert_only([internet.pages.decoys[form]], [echo.replies[FORMS.index(form)].encode()])


def test_an_echoed_secret_in_the_guests_memory(echo, server):
    """find the decoys"""
    echo.assert_only(echo.decoys, search.memory(server.vm_of(echo.guest)))


@pytest.mark.one_machine("it reads the server's own files")
def test_an_echoed_secret_on_the_guests_disk(echo, server):
    """find the decoys"""
    disk = server.store / "vms" / server.vm_of(echo.guest).id / "disk"
    echo.assert_only(echo.decoys, search.contents(disk))


@pytest.mark.parametrize("image", ["memory", "disk"])
@pytest.mark.one_machine("it reads the server's own files")
def test_an_echoed_secret_in_a_checkpoint(echo, server, image):
    """find the decoys, unpacked"""
    # It is the sandbox's only checkpoint, so its parents are older than the secret.
    layer = server.store / "layers" / f"{echo.checkpoint}.{image}"
    manifest = server.store / "checkpoints" / echo.checkpoint
    echo.assert_only(echo.decoys, chain(search.unpacked(layer), search.contents(manifest)))


def test_an_echoed_secret_in_the_servers_log(echo, server):
    """find the sandbox's id"""
    echo.assert_only([echo.guest.id], [server.log.read_bytes()])


def test_an_echoed_secret_in_the_decision_log(echo):
    """find the requests' paths"""
    log = json.dumps(echo.decisions).encode()
    echo.assert_only([f"/echo/{form}" for form in FORMS], [log])


@pytest.mark.one_machine("it reads the server's own files")
def test_an_echoed_secret_in_the_database(echo, server):
    """find the secret's name"""
    files = server.data_dir.glob("warren.db*")
    echo.assert_only([echo.secret_name], (file.read_bytes() for file in files))


@pytest.mark.parametrize("place", ["memory", "disk", "checkpoint memory", "checkpoint disk"])
@pytest.mark.parametrize("kind", ["aws", "basic", "ssh"])
@pytest.mark.one_machine("it reads the server's own files")
def test_a_used_key_in_any_encoding(echo, server, kind, place):
    """find decoys of its shape, so encoded"""
    keys = echo.keys.get(kind) or pytest.skip("OpenSSH's sshd is not installed")
    vm = server.vm_of(echo.guest)
    if place == "memory":
        blocks = search.memory(vm)
    elif place == "disk":
        blocks = search.contents(server.store / "vms" / vm.id / "disk")
    else:
        blocks = search.unpacked(server.store / "layers" / f"{echo.checkpoint}.{place.split()[1]}")
    found = keys.found_in(blocks)
    assert not found.intersection(keys.secrets), "a secret is there"
    assert found == set(keys.decoys), "the search missed a control"


def test_a_used_key_in_the_logs(echo, server):
    """find the sandbox's id and the requests' paths"""
    controls = [echo.guest.id.encode(), b"/reflect/authorization/plain"]
    keys = Keys([secret for keys in echo.keys.values() for secret in keys.secrets], controls)
    logs = [server.log.read_bytes(), json.dumps(echo.decisions).encode()]
    assert keys.found_in(logs) == set(controls)
