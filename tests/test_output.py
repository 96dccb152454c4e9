"""A command's stream of events: what it carries, what is kept, and what slow readers get."""

import random

import pytest
from harness import MIB, Output, wait_until

KEPT_BYTES = 4 * MIB


def noise(sandbox, size, **options):
    return sandbox.start("head", "-c", str(size), "/dev/zero", **options)


def test_emoji_written_one_byte_at_a_time_arrive_whole_on_both_streams(sandbox):
    text = "🐇é👩‍🔬"
    escapes = " ".join(f"{byte:o}" for byte in text.encode())
    script = f'for b in {escapes}; do printf "\\\\$b"; printf "\\\\$b" >&2; sleep 0.01; done'

    result = sandbox.exec("sh", "-c", script)
    assert (result["stdout"], result["stderr"]) == (text, text)
    output = sandbox.start("sh", "-c", script).output()
    assert (output.stdout.decode(), output.stderr.decode()) == (text, text)


@pytest.mark.smoke
def test_binary_output_arrives_unchanged(sandbox):
    data = random.Random(0).randbytes(MIB)
    sandbox.write("data", data)
    output = sandbox.start("sh", "-c", "cat data; cat data >&2").output()
    assert (output.stdout == data, output.stderr == data) == (True, True)


def test_output_is_kept_after_the_exit_and_replays_from_the_start(sandbox):
    command = sandbox.start("sh", "-c", "echo out; echo err >&2; exit 5")
    wait_until(lambda: command.info()["exit"], "the command has ended")
    for _ in range(2):
        output = command.output()
        assert (output.stdout, output.stderr) == (b"out\n", b"err\n")
        assert (output.last.name, output.last.data["exit_code"]) == ("exit", 5)


def test_a_stream_goes_on_after_the_last_event_id(sandbox):
    command = sandbox.start(
        "sh", "-c", "echo one; read _; echo two >&2; echo three", open_stdin=True
    )
    with command.events() as events:
        first = next(events)
    assert first.output == b"one\n"

    command.send(b"\n")
    rest = command.output(after=first.id)
    assert (rest.stdout, rest.stderr) == (b"three\n", b"two\n")


@pytest.mark.extra
def test_output_that_nobody_reads_takes_bounded_memory_and_leaves_a_gap(sandbox):
    size = 48 * MIB
    before = sandbox.metrics()["memory_used_bytes"]
    script = f"echo first; read _; head -c {size} /dev/zero; echo last"
    command = sandbox.start("sh", "-c", script, open_stdin=True)
    command.wait_for_output(b"first")
    command.send(b"\n")
    wait_until(lambda: command.info()["exit"], "the command has ended")
    assert sandbox.metrics()["memory_used_bytes"] - before < size / 3

    output = command.output()
    assert output.stdout.endswith(b"\0last\n")
    assert KEPT_BYTES / 2 < len(output.stdout) <= KEPT_BYTES
    assert output.gap_bytes + len(output.stdout) == len("first\nlast\n") + size


@pytest.mark.extra
def test_a_stalled_reader_gets_a_gap_and_delays_nobody(sandbox):
    # More than is kept, plus all that the sockets on the way can hold.
    size = 32 * MIB
    script = f"read _; head -c {size} /dev/zero; echo last"
    command = sandbox.start("sh", "-c", script, open_stdin=True)
    with command.events() as stalled, command.events() as eager:
        command.send(b"\n")
        outputs = Output.of(eager), Output.of(stalled)

    assert outputs[1].gap_bytes > 0
    for output in outputs:
        assert output.stdout.endswith(b"last\n")
        assert output.gap_bytes + len(output.stdout) == size + len("last\n")


def test_a_lossless_command_waits_for_its_reader(sandbox):
    size = 2 * KEPT_BYTES
    lossless = noise(sandbox, size, lossless=True)
    ordinary = noise(sandbox, 2 * size)
    wait_until(lambda: ordinary.info()["exit"], "a longer command has ended")
    assert lossless.info()["exit"] is None

    output = lossless.output()
    assert (output.gap_bytes, len(output.stdout), output.last.data["exit_code"]) == (0, size, 0)


@pytest.mark.parametrize("reason", ["paused", "rolled_back", "deleted"])
def test_a_stream_says_what_interrupted_it(sandbox, reason):
    command = sandbox.start("sh", "-c", "echo ready; sleep 100000")
    with command.events() as events:
        assert next(events).output == b"ready\n"
        match reason:
            case "paused":
                sandbox.pause()
            case "rolled_back":
                sandbox.rollback(sandbox.checkpoint()["id"])
            case "deleted":
                sandbox.delete()
        assert [(event.name, event.data) for event in events] == [
            ("interrupted", {"reason": reason})
        ]
