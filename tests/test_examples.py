"""The scripts in examples/."""

import subprocess
import sys

import pytest
from harness import EXAMPLES, MEMORY_MIB, patience

SDK = EXAMPLES.with_name("sdk") / "python/src"


def run(example, api, folder):
    done = subprocess.run(
        [sys.executable, "-B", EXAMPLES / example],
        env={"WARREN_URL": api.url, "WARREN_API_KEY": api.key, "PYTHONPATH": SDK},
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=patience(280),
    )
    assert done.returncode == 0, done.stderr
    assert (api.sandboxes(), api.items("/v1/checkpoints")) == ([], [])
    return done.stdout


@pytest.mark.extra
def test_the_spreadsheet_example(api, tmp_path):
    assert run("clean_spreadsheet.py", api, tmp_path).splitlines() == [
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


@pytest.mark.host_only
@pytest.mark.extra
def test_the_agent_undoes_two_attempts_and_shows_the_third(api, tmp_path):
    output = run("agent_with_undo.py", api, tmp_path)
    assert output.count("Undoing") == 2
    assert '+    return sum(float(price.replace(",", ""))' in output


@pytest.mark.host_only
def test_the_best_fork_that_loses_no_data_is_kept(api, tmp_path):
    *attempts, kept = run("best_of_n.py", api, tmp_path).splitlines()
    assert kept.startswith("Kept gzip -9") and kept.removeprefix("Kept ") in attempts
    assert sum("loses data" in line for line in attempts) == 1


@pytest.mark.extra
@pytest.mark.host_only
def test_fifty_tasks_are_graded_on_a_host_with_room_for_eight(new_server, tmp_path):
    server = new_server().restore().start("--memory-capacity-mib", str(8 * MEMORY_MIB))
    assert run("evaluation.py", server.new_project(), tmp_path) == "45 of 50 passed\n"
