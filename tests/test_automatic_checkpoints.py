"""The checkpoints that a sandbox takes by itself."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import MIB, Output, wait_until, witness

BUSY = ("sh", "-c", "while :; do sleep 0.05; done")


def automatic(sandbox):
    return {item["id"] for item in sandbox.checkpoints() if item["cause"] == "interval"}


def wait_for_more(sandbox, count):
    known = automatic(sandbox)
    wait_until(lambda: len(automatic(sandbox) - known) >= count, f"{count} more checkpoints exist")


def test_they_are_on_by_default(sandbox):
    assert sandbox.info()["checkpoint_interval_s"] == 60


def test_they_break_no_command_stream_or_upload(api):
    sandbox = api.create(checkpoint_interval_s=1)
    count = "n=0; until [ -e done ]; do n=$((n + 1)); echo $n; sleep 0.02; done"

    def upload():
        yield b"a" * MIB
        wait_for_more(sandbox, 3)
        yield b"b" * MIB

    with ThreadPoolExecutor() as pool, sandbox.start("sh", "-c", count).events() as events:
        waiting = pool.submit(sandbox.sh, count)
        try:
            sandbox.write("upload", upload())
        finally:
            sandbox.write("done", b"")
        streamed = Output.of(events)

    assert streamed.last.data["exit_code"] == 0
    for text in (streamed.stdout, waiting.result()):
        numbers = list(map(int, text.split()))
        assert numbers and numbers == list(range(1, len(numbers) + 1))
    assert sandbox.read("upload") == b"a" * MIB + b"b" * MIB


@pytest.mark.extra
def test_they_are_skipped_while_nothing_happens(api):
    idle, busy = api.create(checkpoint_interval_s=1), api.create(checkpoint_interval_s=1)
    idle.start("sleep", "100000")
    busy.start(*BUSY)
    wait_until(lambda: automatic(idle), "the start of the command is saved")

    # On a slow host, the end of the start or of a thaw may use enough CPU to be saved too.
    def unchanged_for_three_intervals():
        before = automatic(idle)
        wait_for_more(busy, 3)
        return automatic(idle) == before and before

    settled = wait_until(unchanged_for_three_intervals, "the idle one is skipped")

    idle.write("file", b"a change by the API alone")
    wait_until(lambda: automatic(idle) - settled, "the change is saved")


@pytest.mark.extra
def test_they_are_thinned_and_those_that_stay_still_restore(api):
    sandbox = witness.start(api.create(checkpoint_interval_s=1), 1)
    explicit = sandbox.checkpoint()
    sandbox.start(*BUSY)
    seen = set()

    def some_are_gone():
        listed = automatic(sandbox)
        seen.update(listed)
        return seen - listed

    wait_until(some_are_gone, "some are thinned away", seconds=180)
    sandbox.update(checkpoint_interval_s=0)
    kept = [checkpoint["id"] for checkpoint in sandbox.checkpoints()]
    assert explicit["id"] in kept
    assert len(kept) > 10
    assert witness.verified_steps(api.create(checkpoint=kept[5])) == (1,)
