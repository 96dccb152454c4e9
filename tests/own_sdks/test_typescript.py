"""The TypeScript SDK, as scripts/lint-sdks builds it."""

import subprocess
from pathlib import Path

import manual
import pytest
from harness import patience

pytestmark = [
    pytest.mark.host_only,
    pytest.mark.skipif(
        not (manual.CHECKOUT / "sdk/typescript/dist").exists(), reason="run scripts/lint-sdks first"
    ),
]


def check(name, api):
    command = ["node", Path(__file__).with_name("checks.mjs"), name]
    done = subprocess.run(command, capture_output=True, text=True, timeout=patience(200))
    assert done.returncode == 0, done.stderr
    assert (api.sandboxes(), api.items("/v1/checkpoints")) == ([], [])


@pytest.mark.parametrize(
    "name",
    ["commands", "contents", "client", pytest.param("files_and_history", marks=pytest.mark.extra)],
)
def test_it_works_and_cleans_up(name, api):
    check(name, api)


def test_a_lost_reply_repeats_nothing(api, lossy):
    check("lost_replies", api)
    assert lossy == []
