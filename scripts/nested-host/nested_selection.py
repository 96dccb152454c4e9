"""A pytest plugin that chooses and orders the tests for the emulated host."""

import pytest


def pytest_configure(config: pytest.Config) -> None:
    chosen = config.option.markexpr
    config.option.markexpr = f"({chosen}) and not host_only" if chosen else "not host_only"


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    # Debian 12's pytest never ends a package's fixture that a subpackage began, so whatever ran
    # after the containment tests would still be in their namespaces.
    items.sort(key=lambda item: item.nodeid.startswith("tests/network/containment/"))
