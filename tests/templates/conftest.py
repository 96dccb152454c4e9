"""Fixtures. These tests have a server of their own, which may pull from registries on loopback."""

import pytest
from cli.conftest import cleanup, warren  # noqa: F401
from conftest import shared
from harness import Deployment

from . import BUILD
from .images import Layout, registry


class PullingServer(Deployment):
    has_own_machines = False

    def environment(self, **variables):
        # No test may find a login of whoever runs it.
        own = {"WARREN_ALLOW_INTERNAL": "127.0.0.1/32", "DOCKER_CONFIG": str(self.home)}
        return super().environment(**own | variables)


@pytest.fixture(scope="package")
def server():
    """Fails the run if a build, however it ended, has left anything."""
    yield from shared(PullingServer())


@pytest.fixture(scope="package")
def layout(tmp_path_factory):
    return Layout(tmp_path_factory.mktemp("images") / "layout")


@pytest.fixture(scope="package")
def public(layout):
    with registry(layout.path.with_name("registry")) as running:
        yield running


@pytest.fixture(scope="package")
def private(layout):
    with registry(layout.path.with_name("registry"), authenticated=True) as running:
        yield running


@pytest.fixture
def build(warren, tmp_path):  # noqa: F811
    """Returns the version's id and the log."""

    def build(name, dockerfile, *flags, **options):
        (tmp_path / "Dockerfile").write_bytes(dockerfile.encode())
        out, log = warren(*BUILD, name, ".", *flags, **options)
        return out.strip(), log

    return build
