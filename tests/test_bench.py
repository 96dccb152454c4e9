"""`warren bench` measures what it says and leaves nothing behind. No figure is judged here."""

import json
import os
import shutil
from pathlib import Path

import pytest
from harness import SEED, VMM, host, patience

FEW = ("--samples", "1", "--forks", "2", "--generations", "3", "--sandboxes", "2")
FEW += ("--stored", "110", "--cycles", "4", "--clients", "2", "--steps", "4")


@pytest.fixture
def bench(new_server):
    """Returns the report's host, and its rows by name."""
    server = new_server()

    def bench(*rows, **variables):
        command = ("bench", "--json", "--from", SEED, *FEW, *rows)
        done = server.cli(*command, env=server.environment(**variables), timeout=patience(900))
        assert not server.vmm_processes() and not host.mounts_under(server.home)
        assert not list(server.home.glob("warren-bench-*"))
        report = json.loads(done.stdout)
        return report["host"], {row["name"]: row for row in report["rows"]}

    return bench


def references(row):
    return {comparison["against"]: comparison for comparison in row["comparisons"]}


@pytest.mark.extra
def test_a_row_is_set_against_its_reference_with_hits_and_misses_apart(bench):
    machine, rows = bench("create-miss", "exec")
    assert machine["vmm"] == VMM
    ours, floor = rows["create-miss"]["warren"], references(rows["create-miss"])["floor"]
    assert floor["value"] == pytest.approx(ours["p50"] / floor["reference"]["p50"])
    assert rows["create-miss"]["standbys"] == {"hits": 0, "misses": 1}
    assert rows["exec"]["warren"]["samples"] == 5


@pytest.mark.long
def test_a_reference_that_is_not_installed_is_skipped_by_name(bench, tmp_path):
    for folder in os.environ["PATH"].split(":"):
        for program in Path(folder).glob("*"):
            if program.name != "runsc" and shutil.which(program.name) == str(program):
                (tmp_path / program.name).symlink_to(program)
    _, rows = bench("create", PATH=str(tmp_path))
    assert "runsc" in references(rows["create-output"])["runsc"]["skipped"]
    assert rows["create-output"]["standbys"] == {"hits": 1, "misses": 0}


@pytest.mark.long
def test_every_row_is_measured_or_says_why_not(bench):
    _, rows = bench()
    needs_firecracker = {"stall", "generations", "size", "fork-memory"}
    skipped = {name for name, row in rows.items() if row["skipped"]}
    assert skipped == (needs_firecracker if VMM == "qemu" else set())
    assert all(row["warren"]["p50"] > 0 for name, row in rows.items() if name not in skipped)
