"""What scripts/test tells the tests, and how long they wait."""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import pytest

T = TypeVar("T")


def _required(name: str) -> str:
    if name not in os.environ:
        raise pytest.UsageError(f"{name} is not set; run the tests through scripts/test")
    return os.environ[name]


BINARY = Path(_required("WARREN_TEST_BINARY")).absolute()
SEED = Path(_required("WARREN_TEST_SEED")).absolute()
# The start of the paths of seeds that have another built-in template, and are kept between runs.
KEPT_SEEDS = os.environ.get("WARREN_TEST_KEPT_SEEDS", str(SEED))
VMM = _required("WARREN_TEST_VMM")
# The last release's program, and a seed that it made.
PREVIOUS = Path(os.environ.get("WARREN_TEST_PREVIOUS", "/nowhere"))
SLOWDOWN = float(os.environ.get("WARREN_TEST_SLOWDOWN", "1"))
# Whether the shared servers are clusters.
CLUSTER = os.environ.get("WARREN_TEST_CLUSTER") == "1"
CLUSTER_TOOLS = Path(os.environ.get("WARREN_TEST_CLUSTER_TOOLS", "/nowhere"))
EXAMPLES = Path(__file__).parents[2] / "examples"
MIB = 1 << 20


def patience(seconds: float = 90) -> float:
    """A deadline that only a hang should reach, stretched for slow hosts."""
    return seconds * SLOWDOWN


def wait_until(condition: Callable[[], T | None], what: str, seconds: float = 90) -> T:
    """Returns the first true value of `condition`."""
    deadline = time.monotonic() + patience(seconds)
    pause = 0.02
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(pause)
        pause = min(pause * 1.5, 0.3)
    return value
