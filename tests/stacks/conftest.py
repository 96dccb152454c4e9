"""Fixtures. These tests run in the lab's namespaces too, and each file has a server of its own."""

import os

import manual
import pytest
from harness import BINARY
from sdks.conftest import addressing, api, internet  # noqa: F401


@pytest.fixture
def guide(server, api, tmp_path):  # noqa: F811
    """Makes a shell that types an example from the manual."""

    def guide(page, start):
        programs, folder = tmp_path / "bin", tmp_path / "work"
        programs.mkdir()
        folder.mkdir()
        (programs / "warren").symlink_to(BINARY)
        path = f"{programs}{os.pathsep}{os.environ['PATH']}"
        environment = server.environment(WARREN_URL=api.url, WARREN_API_KEY=api.key, PATH=path)
        commands = manual.example(page, start).commands
        return manual.Shell(commands, folder, environment, check=lambda _: None)

    return guide
