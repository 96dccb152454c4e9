import signal
from contextlib import closing

import pytest
from harness import CLUSTER
from harness.receiver import Receiver

# No checkpoints but those that the test asks for.
PLAIN = {"checkpoint_interval_s": 0, "undo": False}


@pytest.fixture
def colleague(server, api):
    """Makes a client with a new key of the project. Its `id` is the key's."""

    def make(role, **options):
        created = api.post("/v1/keys", role=role, **options)
        client = server.client(created["key"])
        client.id = created["id"]
        return client

    return make


@pytest.fixture
def cli(server, api):
    """Runs `warren` with the project's key, or another client's."""

    def run(*arguments, client=api, **options):
        environment = server.environment(WARREN_URL=server.url, WARREN_API_KEY=client.key)
        return server.cli(*arguments, env=environment, **options)

    return run


@pytest.fixture
def receiver(server, api):
    """The server may reach loopback meanwhile. `api` puts its flags back."""
    if CLUSTER:
        pytest.skip("a cluster's machines do not share this loopback")
    server.stop(signal.SIGQUIT)
    server.start("--allow-internal", "127.0.0.1/32")
    with closing(Receiver()) as listening:
        yield listening
        if not server.running:
            server.start()
        for webhook in api.items("/v1/webhooks"):
            api.delete(f"/v1/webhooks/{webhook['id']}")
