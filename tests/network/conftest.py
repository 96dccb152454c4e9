"""Fixtures. While this package's tests run, pytest itself is in the lab's namespaces."""

from contextlib import ExitStack

import pytest
from conftest import shared

from .lab import Guest, Internet, LabServer


@pytest.fixture(scope="package")
def internet():
    with ExitStack() as cleanup:
        yield Internet(cleanup)


@pytest.fixture(autouse=True)
def journal(internet):
    """What has reached the mocks during this test."""
    internet.reset()
    return internet.journal


@pytest.fixture(scope="package")
def server(internet):
    """Takes the place of the other tests' server, also for `api` and `sandbox`."""
    yield from shared(LabServer(internet))


@pytest.fixture(scope="package")
def shared_guest(server):
    return Guest(server.new_project().create(checkpoint_interval_s=0)).start_probe()


@pytest.fixture
def guest(shared_guest):
    """The one sandbox that most tests use, with an empty policy."""
    shared_guest.set_policy()
    return shared_guest
