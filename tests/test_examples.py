"""The scripts in examples/."""

import subprocess
import sys

import pytest
from harness import EXAMPLES, patience


@pytest.mark.extra
def test_the_spreadsheet_example_runs_and_leaves_nothing(server, api, tmp_path):
    done = subprocess.run(
        [sys.executable, EXAMPLES / "clean_spreadsheet.py"],
        env={"WARREN_URL": server.url, "WARREN_API_KEY": api.key},
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=patience(240),
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines() == [
        "Loaded 12 rows.",
        "Dropping what is malformed: 4 rows, totalling 389.40.",
        "Repairing what is malformed: 10 rows, totalling 2190.15.",
        "The original still has its 12 rows.",
        "Paused the better fork. It holds no memory now, and could wait for days.",
        "Resumed it, with its variables intact: 10 rows, totalling 2190.15.",
        "Deleted by mistake: /home/user/expenses.csv",
        "Restored it from the checkpoint, and kept the work done since.",
        "Wrote clean_expenses.csv.",
    ]
    cleaned = (tmp_path / "clean_expenses.csv").read_text().splitlines()
    assert (cleaned[0], len(cleaned)) == ("date,team,amount", 11)
    assert "2026-03-04,research,1250.00" in cleaned
    assert (api.sandboxes(), api.items("/v1/checkpoints")) == ([], [])
