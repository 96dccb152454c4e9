"""Fixtures. These tests share a cluster with a short lease, and may do what they like to it."""

import signal
from contextlib import contextmanager

import pytest
from cli.conftest import cleanup  # noqa: F401
from conftest import shared
from harness import Cluster, patience, wait_until, witness


class HastyCluster(Cluster):
    lease_s = round(patience(9))
    # These tests count the VMs on each node.
    has_standbys = False


@pytest.fixture(scope="package")
def cluster():
    yield from shared(HastyCluster())


@pytest.fixture
def api(cluster):
    """A new project. Afterwards every operation must end, and all is put right."""
    api = cluster.new_project()
    yield api
    cluster.start()
    for node in cluster.nodes:
        cluster.admin.delete(f"/v1/nodes/{node.name}/drain")
    wait_until(lambda: set(cluster.states().values()) == {"ready"}, "both nodes are ready")
    unfinished = "SELECT id FROM operations WHERE state IN ('pending', 'running')"
    wait_until(lambda: not cluster.column(unfinished), "every operation has ended")
    api.delete_everything()


@pytest.fixture
def sandbox(api):
    """With a process that has taken step 1, and no checkpoints but those that the test makes."""
    return witness.start(api.create(checkpoint_interval_s=0, undo=False), 1)


@contextmanager
def restarted(parts, **variables):
    """With these variables, and each with its name as that of its service."""

    def restart(overrides):
        for part in parts:
            if part.running:
                part.stop(signal.SIGQUIT)
            part.overrides = overrides and overrides | {"OTEL_SERVICE_NAME": part.name}
            part.start()

    restart(variables)
    try:
        yield
    finally:
        restart({})


def replicated(sandbox, **options):
    """A new checkpoint, once it is in the object store."""
    path = f"/v1/checkpoints/{sandbox.checkpoint(**options)['id']}"
    wait_until(lambda: sandbox.api.get(path)["replicated"], "the checkpoint is replicated")
    return sandbox.api.get(path)
