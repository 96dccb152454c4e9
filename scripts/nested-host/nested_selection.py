"""A pytest plugin that chooses the tests for the emulated hosts, and shares them out by file."""

from collections.abc import Iterator
from itertools import chain, groupby, pairwise
from pathlib import Path

import pytest

# A disk that all the hosts have, with a block for each file of tests.
CLAIMS = "/dev/vdc"
BLOCK_BYTES = 4096
STARTED = Path("/run/tests-started")


def pytest_configure(config: pytest.Config) -> None:
    chosen = config.option.markexpr
    config.option.markexpr = f"({chosen}) and not host_only" if chosen else "not host_only"


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    # Debian 12's pytest never ends a package's fixture that a subpackage began, so whatever ran
    # after the containment tests would still be in their namespaces.
    items.sort(key=lambda item: item.nodeid.startswith("tests/network/containment/"))


def claim(number: int) -> bool:
    """Whether no other host has taken this file. At worst, two that ask at once both run it."""
    # Linux drops its cache of a disk when that is closed, so each claim reads afresh.
    with open(CLAIMS, "r+b", buffering=0) as claims:
        claims.seek(number * BLOCK_BYTES)
        if claims.read(1) == b"x":
            return False
        claims.seek(number * BLOCK_BYTES)
        claims.write(b"x")
        return True


def claimed(items: list[pytest.Item]) -> Iterator[pytest.Item]:
    for number, (_, in_file) in enumerate(groupby(items, key=lambda item: item.path)):
        if claim(number):
            yield from in_file


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session: pytest.Session) -> bool | None:
    if session.testsfailed or session.config.option.collectonly:
        return None
    if STARTED.exists():
        raise pytest.UsageError("pytest can run only once in a host: the tests are already claimed")
    STARTED.touch()
    # pytest must know the next test, to tell which fixtures to end.
    for item, following in pairwise(chain(claimed(session.items), [None])):
        session.config.hook.pytest_runtest_protocol(item=item, nextitem=following)
        if session.shouldfail:
            raise session.Failed(session.shouldfail)
        if session.shouldstop:
            raise session.Interrupted(session.shouldstop)
    return True


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    # The summary may be an hour away.
    if report.failed:
        print(f"\n{report.longreprtext}")
