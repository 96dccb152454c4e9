"""docs/security.md cites a test for each guarantee."""

import re
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]


def functions_in(pattern):
    sources = (file.read_text() for file in CHECKOUT.glob(pattern))
    return {name for source in sources for name in re.findall(r"\b(?:def|fn) (\w+)\(", source)}


@pytest.mark.host_only
def test_every_cited_test_exists_and_every_containment_check_is_cited():
    document = (CHECKOUT / "docs/security.md").read_text()
    cited = set(re.findall(r"`((?:[a-z0-9]+_){3,}[a-z0-9]+)`", document))
    assert cited - functions_in("tests/**/test_*.py") - functions_in("crates/**/*.rs") == set()

    checks = functions_in("tests/network/containment/test_*.py")
    marked = set(re.findall(r"`(\w+)` †", document))
    assert marked == {name for name in checks if name.startswith("test_")}
