"""A site echoes a secret to a guest, which keeps all that it gets. No trace of the secret may be
found afterwards. Each echo is followed by a decoy, which only the site knew and which must be.
"""

import json
import secrets
from dataclasses import dataclass
from itertools import chain

import pytest

from ..lab import Guest, marker
from ..lab.guest import bearer
from . import search

API = "api.example.com"
FORMS = ("plain", "header", "split", "gzipped")


@dataclass
class Echo:
    guest: Guest
    secret_name: str
    secret: str
    decoys: set[str]
    replies: list[str]
    decisions: list[dict]
    checkpoint: str

    def assert_only(self, controls, blocks):
        found = search.found_in(blocks, [self.secret, *controls])
        assert self.secret not in found, "the secret is there"
        assert found == set(controls), "the search missed a control"


@pytest.fixture(scope="module")
def echo(server, internet):
    api = server.new_project()
    guest = Guest(api.create(checkpoint_interval_s=0, undo=False)).start_probe()
    name, secret = marker(), secrets.token_hex(16)
    decoys = internet.pages.decoys = {form: secrets.token_hex(16) for form in FORMS}
    guest.set_secret(name, secret)
    guest.set_policy(allow=[API], inject=[bearer(API, name, env="API_TOKEN")])

    replies = [guest.get(API, f"/echo/{form}") for form in FORMS]
    # HTTP/2 has code of its own, and its own lines in the server's log.
    guest.run("curl", "-kfisS", "--http2", *(f"https://{API}/echo/{form}" for form in FORMS))
    sent = [request.headers["authorization"] for request in internet.journal.requests("/echo/")]
    assert sent == [f"Bearer {secret}"] * 2 * len(FORMS)
    guest.probe("save_received", "/root/received")
    # Read now, since a restart of the server empties the log.
    decisions, checkpoint = guest.decisions(), guest.checkpoint()["id"]
    yield Echo(guest, name, secret, set(decoys.values()), replies, decisions, checkpoint)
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
