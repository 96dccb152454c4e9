"""What a sandbox's history records, and what it costs."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import refused, wait_until

MAPPED_WRITE = """
import mmap, sys
with open("mapped", "r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
    print("ready", flush=True)
    for line in sys.stdin:
        memory[:1] = line[:1].encode()
        print("wrote", line.strip(), flush=True)
"""


def fields(steps, *names):
    return [tuple(step[name] for name in names) for step in steps]


@pytest.mark.smoke
def test_each_request_is_a_step_and_only_those_that_change_something_cost_a_checkpoint(api):
    key = api.post("/v1/keys")
    sandbox = api.create(checkpoint_interval_s=0)
    sandbox.run("ls", "-l", "/etc")
    sandbox.write("notes", b"one")
    reply = sandbox.api.request(
        "POST",
        f"{sandbox.path}/exec",
        json={"cmd": ["sh", "-c", "cat notes; echo ' bad' >&2; exit 3"]},
        headers={"Authorization": f"Bearer {key['key']}"},
    )
    sandbox.sh("chmod +x notes")
    api.post(f"{sandbox.path}/files/mkdir", path="/home")
    with refused("file_not_found"):
        sandbox.remove("absent")
    with refused("invalid_request"):
        sandbox.exec("true", user="nobody-at-all")
    sandbox.exec("sleep", "60", timeout_s=0.1)
    sandbox.read("notes")

    steps = sandbox.steps(limit=3)
    assert fields(steps, "n", "kind", "summary", "exit_code", "changed") == [
        (1, "command", "ls -l /etc", 0, False),
        (2, "file", "notes", 0, True),
        (3, "command", "cat notes; echo ' bad' >&2; exit 3", 3, False),
        (4, "command", "sh -ec 'chmod +x notes'", 0, True),
        (5, "file", "make directory /home", 0, False),
        (6, "file", "delete absent", 1, False),
        (7, "command", "true", None, False),
        (8, "command", "sleep 60", 137, False),
    ]
    assert reply.headers["Warren-Step"] == "3"
    assert [step["key_id"] == key["id"] for step in steps[1:4]] == [False, True, False]
    assert [step["n"] for step in steps if step["timed_out"]] == [8]
    assert "nobody-at-all" in sandbox.step(7)["output"]
    assert sandbox.steps(newest_first=True, limit=3) == steps[::-1]
    made = [step["checkpoint_id"] for step in steps if step["checkpoint_id"]]
    assert fields(sandbox.checkpoints()[::-1], "id", "cause") == [(it, "step") for it in made]
    assert len(made) == 2
    with refused("step_not_found"):
        sandbox.step(9)


def test_a_step_keeps_the_end_of_its_output_while_paused_but_no_input_or_value(api):
    sandbox = api.create(env={"TOKEN": "of-the-sandbox"})
    script = "seq 5000; cat >/dev/null; echo $TOKEN $OWN of-the-sandbox"
    sandbox.sh(script, env={"OWN": "of-the-command"}, stdin="typed input")
    sandbox.write("file", b"written content")
    terminal = sandbox.start("head", "-n1", pty={"cols": 80, "rows": 24})
    terminal.send(b"typed input\n")
    assert b"typed input" in terminal.output().stdout
    sandbox.pause()

    steps = [sandbox.step(n) for n in (1, 2, 3)]
    assert sandbox.info()["state"] == "paused"
    assert steps[0]["output"].endswith("\n5000\n$TOKEN $OWN $TOKEN\n")
    assert 4000 < len(steps[0]["output"]) <= 4096
    assert steps[2]["exit_code"] == 0
    for text in ("of-the-", "typed input", "written content"):
        assert text not in json.dumps(steps)


def test_a_value_is_kept_out_of_a_quoted_argument_and_of_a_refusal(api):
    value = "it's a\\secret $1"
    sandbox = api.create(env={"VALUE": value})
    sandbox.run("true", f"print('{value}')")
    with refused("file_not_found", "invalid_request"):
        sandbox.exec("true", cwd=f"/{value}")
    assert "secret" not in json.dumps([sandbox.step(1), sandbox.step(2)])
    assert "$VALUE" in sandbox.step(1)["summary"] and "$VALUE" in sandbox.step(2)["output"]


@pytest.mark.extra
def test_a_job_that_an_undo_brings_back_runs_again_in_the_history(sandbox):
    job = sandbox.start("sh", "-c", "read status; exit $status", open_stdin=True)
    sandbox.write("file", b"")
    for status in 3, 4:
        assert sandbox.step(1)["ended_at"] is None
        job.send(f"{status}\n".encode())
        wait_until(lambda: sandbox.step(1)["ended_at"], "the job's end is recorded")
        assert sandbox.step(1)["exit_code"] == status
        sandbox.undo(before=2)


@pytest.mark.extra
def test_a_write_through_a_mapping_is_a_change(sandbox):
    sandbox.write("mapped", b"a")
    sandbox.sh("python3 -c \"open('mapped', 'r+').close()\"")
    sandbox.run("python3", "-c", MAPPED_WRITE, stdin="b\n")
    assert [step["changed"] for step in sandbox.steps()] == [True, False, True]

    # A job's write is in no step, but the state before the next one has it.
    job = sandbox.start("python3", "-c", MAPPED_WRITE, open_stdin=True)
    job.wait_for_output(b"ready")
    sandbox.write("other", b"")
    sandbox.steps()
    job.send(b"c\n")
    job.wait_for_output(b"wrote c")
    sandbox.remove("mapped")
    sandbox.undo()
    assert sandbox.read("mapped") == b"c"


def test_steps_that_overlap_are_each_recorded_and_share_checkpoints(sandbox):
    # None ends before all have written, so the first capture has it all, however slow the host.
    all_have_written = "until set -- *; [ $# = 8 ]; do sleep 0.2; done"
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: sandbox.sh(f": >{name}; {all_have_written}"), "abcdefgh"))
    steps = sandbox.steps()
    assert fields(steps, "n", "changed") == [(n, True) for n in range(1, 9)]
    assert len({step["checkpoint_id"] for step in steps}) < 4
    assert sandbox.undo(before=1)["undone"] == list(range(1, 9))
    assert sandbox.sh("ls") == ""


@pytest.mark.extra
def test_the_history_and_a_running_job_outlast_a_pause_and_a_killed_server(server, api):
    sandbox = api.create()
    sandbox.sh("echo one >file")
    job = sandbox.start("sh", "-c", "read line; echo got $line; exit 4", open_stdin=True)
    sandbox.pause()
    sandbox.sh("echo two >file")
    before = sandbox.steps()
    assert fields(before, "n", "exit_code") == [(1, 0), (2, None), (3, 0)]
    server.kill()
    server.start()
    assert sandbox.steps() == before
    job.send(b"it\n")
    wait_until(lambda: sandbox.step(2)["exit_code"] == 4, "the job's end is recorded")
    assert sandbox.step(2)["output"] == "got it\n"
    sandbox.sh("echo three >file")
    assert sandbox.undo(before=3)["undone"] == [3, 4]
    assert sandbox.read("file") == b"one\n"


@pytest.mark.one_machine("it reads the database")
@pytest.mark.extra
def test_a_fork_begins_with_its_parents_history_which_goes_with_the_last_of_them(server, api):
    parent = api.create()
    for name in "abc":
        parent.write(name, b"")
    parent.undo()
    [fork], [early] = parent.fork(), parent.fork(before=2)
    parent.write("later", b"")
    fork.write("own", b"")
    assert fields(early.steps(), "n", "summary") == [(1, "a")]
    assert early.sh("ls") == "a"

    parent.delete()
    expected = [(1, "a", parent.id), (2, "b", parent.id), (3, "own", fork.id)]
    assert fields(fork.steps(), "n", "summary", "sandbox_id") == expected
    fork.undo(steps=2)
    assert fork.sh("ls") == "a"
    api.delete_everything()
    assert server.column(f"SELECT id FROM steps WHERE sandbox_id = '{parent.id}'") == []


def test_a_terminal_that_nobody_is_attached_to_does_not_keep_a_sandbox_awake(api):
    sandbox = api.create(idle_timeout_s=1)
    sandbox.start("sh", pty={"cols": 80, "rows": 24})
    assert "idle" in sandbox.wait_for(state="paused")["reason"]
