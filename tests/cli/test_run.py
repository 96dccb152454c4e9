"""`warren run`."""

import json
import os
import signal
from subprocess import PIPE

import pytest
from harness import MIB, patience, wait_until

from .program import AWKWARD_NAMES, RUN, assert_nothing_is_left, finish, local_warren, mode


@pytest.mark.smoke
def test_a_csv_goes_in_and_its_summary_comes_out(warren, api, tmp_path):
    (tmp_path / "data.csv").write_text("item,price\ntea,3\ncafé,4\n")
    program = (
        "import csv, json, sys\n"
        "rows = list(csv.DictReader(open('data.csv')))\n"
        "json.dump({r['item']: int(r['price']) for r in rows}, open('summary.json', 'w'))\n"
        "print(len(rows), 'rows'); print('done', file=sys.stderr)"
    )
    files = ("--in", "data.csv", "--out", "summary.json")
    assert warren(*RUN, *files, "--", "python3", "-c", program) == ("2 rows\n", "done\n")
    assert json.loads((tmp_path / "summary.json").read_text()) == {"tea": 3, "café": 4}
    assert_nothing_is_left(api)


def test_outputs_that_exist_come_out_after_a_failing_command(warren, api, tmp_path):
    (tmp_path / "absent").write_text("from before")
    outputs = ("--out", "absent", "--out", "log:logs/first")
    _, err = warren(*RUN, *outputs, "--", "sh", "-c", "echo why >log; exit 3", status=3)
    assert (tmp_path / "logs/first").read_text() == "why\n"
    assert (tmp_path / "absent").read_text() == "from before"
    assert '"absent"' in err
    warren(*RUN, "--out", "absent", "--", "true", status=125)
    assert_nothing_is_left(api)


def test_folders_travel_with_their_modes_and_awkward_names(warren, tmp_path):
    source = tmp_path / "in:put"
    (source / "empty").mkdir(parents=True)
    for name in AWKWARD_NAMES:
        (source / name).write_text(name)
    (source / "script").write_text("#!/bin/sh\nstat -c '%a %U' \"$@\"")
    (source / "script").chmod(0o750)
    (source / "link").symlink_to("script")
    source.chmod(0o710)
    files = ("--in", "in:put", "--in", "in:put/script:/tmp/s", "--out", "in:put:back")
    out = warren.out(*RUN, *files, "--", "in:put/link", "in:put", "in:put/script", "/tmp/s")
    assert out.splitlines() == ["710 user", "750 user", "750 user"]
    back = tmp_path / "back"
    assert sorted(os.listdir(back)) == sorted(os.listdir(source))
    assert [(back / name).read_text() for name in AWKWARD_NAMES] == AWKWARD_NAMES
    assert mode(back / "script") == 0o750
    assert os.readlink(back / "link") == "script"


def test_an_output_that_cannot_be_saved_keeps_the_sandbox(warren, api, tmp_path):
    (tmp_path / "result").mkdir()
    _, err = warren(*RUN, "--out", "result", "--", "sh", "-c", "echo 42 >result", status=125)
    (kept,) = api.sandboxes()
    assert f"kept the sandbox {kept.id}" in err
    assert kept.read("result") == b"42\n"
    assert (kept.info()["timeout_s"], kept.info()["paused_retention_s"]) == (0, 0)
    assert os.listdir(tmp_path) == ["result"]


def test_keep_leaves_an_ordinary_sandbox(warren, api):
    _, err = warren(*RUN, "--keep", "--", "touch", "made")
    (kept,) = api.sandboxes()
    assert kept.id in err
    assert "made" in kept.names_in(".")
    assert (kept.info()["expires_at"], kept.info()["checkpoint_interval_s"]) == (None, 60)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--in", "missing.csv", "--", "true"], "missing.csv"),
        (["--out", "x:/dev/null/x", "--", "true"], "not a folder"),
        (["--timeout", "0", "--", "true"], "timeout"),
        (["--no-such-flag", "--", "true"], "--no-such-flag"),
        (["--vcpus", "many", "--", "true"], "--vcpus"),
        ([], "COMMAND"),
    ],
)
def test_bad_arguments_start_nothing(new_server, tmp_path, cleanup, arguments, cause):
    server = new_server()
    assert cause in local_warren(server, tmp_path, cleanup)("run", *arguments, status=125)[1]
    assert not server.data_dir.exists()


def test_a_closed_stdout_ends_the_run_quietly(warren, api):
    process = warren.started(*RUN, "--", "yes", "ready")
    process.stdout.close()
    assert process.wait(patience()) == 128 + signal.SIGPIPE
    assert process.stderr.read() == b""
    assert_nothing_is_left(api)


def test_ctrl_c_reaches_the_command_and_a_second_one_kills_it(warren, api):
    script = "trap 'echo caught' INT; echo ready; while :; do sleep 1; done"
    process = warren.started(*RUN, "--", "sh", "-c", script)
    process.send_signal(signal.SIGINT)
    assert process.stdout.readline() == b"caught\n"
    process.send_signal(signal.SIGINT)
    finish(process, 128 + signal.SIGKILL)
    assert_nothing_is_left(api)


def test_ctrl_c_while_the_sandbox_starts_leaves_nothing(warren, api):
    # A size that nothing else uses has to boot, which leaves time to interrupt.
    process = warren.start("run", "--memory-mib", "301", "--", "sleep", "1000")
    wait_until(api.sandboxes, "the sandbox is being created")
    process.send_signal(signal.SIGINT)
    finish(process, 128 + signal.SIGINT)
    wait_until(lambda: not api.sandboxes(), "the sandbox is deleted")


def test_ctrl_c_during_a_copy_leaves_nothing(warren, api):
    process = warren.start(*RUN, "--in", "/dev/stdin:data", "--", "true", stdin=PIPE)
    # More than a pipe holds, so the copy has begun once this returns.
    process.stdin.write(bytes(MIB))
    process.send_signal(signal.SIGINT)
    assert process.wait(patience()) == 128 + signal.SIGINT
    assert_nothing_is_left(api)


@pytest.mark.extra
def test_the_sandbox_of_a_killed_run_deletes_itself_though_it_is_busy(warren, api):
    process = warren.started(*RUN, "--", "sh", "-c", "echo ready; sleep 1000")
    (sandbox,) = api.sandboxes()
    first = sandbox.info()
    assert first["checkpoint_interval_s"] == 0
    assert first["paused_retention_s"] > 0
    wait_until(lambda: sandbox.info()["expires_at"] > first["expires_at"], "it is renewed")
    process.kill()
    process.wait()
    # The same deadlines, only sooner.
    sandbox.update(timeout_s=1, paused_retention_s=1)
    wait_until(lambda: not sandbox.exists(), "the sandbox has deleted itself")
    assert_nothing_is_left(api)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM], ids=lambda how: how.name)
@pytest.mark.one_machine("a node's restart ends its streams")
def test_output_is_whole_across_a_restart_of_the_server(warren, server, api, how):
    script = "echo ready; seq 1000; until [ -e go ]; do sleep 0.2; done; seq 1001 2000; exit 7"
    process = warren.started(*RUN, "--", "sh", "-c", "cat; " + script)
    server.stop(how)
    server.start()
    (sandbox,) = api.sandboxes()
    wait_until(lambda: process.poll() or sandbox.info()["state"] == "running", "it is woken")
    assert process.poll() is None, process.stderr.read()
    sandbox.write("go", b"")
    assert finish(process, 7)[0].split() == [b"%d" % n for n in range(1, 2001)]
    assert_nothing_is_left(api)
