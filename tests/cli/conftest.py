from contextlib import ExitStack

import pytest
from harness import BINARY

from .program import Warren


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def warren(server, api, tmp_path, cleanup):
    """With the key of the test's own project."""
    environment = server.environment(WARREN_URL=api.url, WARREN_API_KEY=api.key)
    return Warren([BINARY], environment, tmp_path, cleanup)
