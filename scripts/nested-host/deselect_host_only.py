"""A pytest plugin that adds `not host_only` to whatever `-m` selects."""

import pytest


def pytest_configure(config: pytest.Config) -> None:
    chosen = config.option.markexpr
    config.option.markexpr = f"({chosen}) and not host_only" if chosen else "not host_only"
