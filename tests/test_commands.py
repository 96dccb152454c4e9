"""Running commands: their surroundings, input, signals, timeouts and limits."""

import time

import pytest
from harness import MEMORY_MIB, MIB, patience, refused, wait_until

RUNNING_COMMANDS = 256
EXEC_OUTPUT_BYTES = 8 * MIB


def has_process(sandbox, command_line):
    return sandbox.exec("pgrep", "-xf", command_line)["exit_code"] == 0


@pytest.mark.smoke
def test_exec_returns_both_streams_and_the_exit_status(sandbox):
    result = sandbox.exec("sh", "-c", "echo out; echo err >&2; exit 3")
    assert (result["stdout"], result["stderr"], result["exit_code"]) == ("out\n", "err\n", 3)
    assert not (result["timed_out"] or result["truncated"] or result["out_of_memory"])

    assert sandbox.run("printf", "%s|", "$HOME", "a b", "*", "") == "$HOME|a b|*||"


def test_a_program_that_cannot_run_exits_as_in_a_shell(sandbox):
    missing = sandbox.exec("no-such-program")
    assert missing["exit_code"] == 127
    assert "no-such-program" in missing["stderr"]
    assert sandbox.exec("/etc/passwd")["exit_code"] == 126


def test_a_command_runs_as_the_user_and_in_the_directory_asked_for(sandbox):
    where = 'echo "$(id -un) $HOME $PWD"'
    assert sandbox.sh(where) == "user /home/user /home/user"
    assert sandbox.sh(where, user="root") == "root /root /root"
    assert sandbox.sh(where, cwd="/var/tmp") == "user /home/user /var/tmp"
    assert "sudo" in sandbox.run("id", "-Gn").split()

    for option in ({"user": "stranger"}, {"cwd": "/stranger"}):
        with refused("invalid_request") as refusal:
            sandbox.exec("true", **option)
        assert "stranger" in refusal.value.detail


def test_a_commands_variables_are_laid_over_the_sandboxes(api):
    sandbox = api.create(env={"A": "sandbox", "B": "é\n'quoted'"})
    assert sandbox.run("printenv", "A", "B", env={"A": "command"}) == "command\né\n'quoted'"
    assert sandbox.run("printenv", "A") == "sandbox"
    sandbox.update(env={"A": "patched"})
    assert sandbox.run("printenv", "A", "B") == "patched\né\n'quoted'"


def test_cat_ends_at_once_unless_stdin_was_asked_for(sandbox):
    waiting = sandbox.start("cat", open_stdin=True)
    assert sandbox.run("cat") == ""
    assert sandbox.start("cat").output().last.data["exit_code"] == 0

    assert waiting.info()["exit"] is None
    waiting.send(b"first\0")
    waiting.wait_for_output(b"first\0")
    waiting.send(b"\xfflast", close=True)
    assert waiting.output().stdout == b"first\0\xfflast"
    with refused("command_conflict"):
        waiting.send(b"too late")


def test_input_larger_than_a_pipe_is_echoed_without_a_deadlock(sandbox):
    text = "0123456789é\n" * 100_000
    assert sandbox.exec("cat", stdin=text)["stdout"] == text


def test_a_background_process_neither_delays_its_command_nor_dies_with_it(sandbox):
    assert sandbox.sh("sleep 100000 & echo hi") == "hi"
    wait_until(lambda: has_process(sandbox, "sleep 100000"), "the background process shows")


def test_output_that_passes_through_a_filter_is_whole(sandbox):
    for _ in range(3):
        assert sandbox.run("bash", "-c", "exec > >(tee log) 2>&1; echo one").strip() == "one"
    slow = "exec > >(while read line; do sleep 0.3; echo $line; done); seq 3"
    assert sandbox.run("bash", "-c", slow).split() == ["1", "2", "3"]


def test_a_busy_background_job_does_not_hold_its_command_until_it_ends(sandbox):
    assert sandbox.sh("yes >/dev/null & echo $! >job; echo hi") == "hi"
    sandbox.sh("kill $(cat job)")


def test_a_command_under_setsid_gives_its_own_output_and_status(sandbox):
    result = sandbox.exec("setsid", "sh", "-c", "sleep 0.5; echo hi; exit 7")
    assert (result["exit_code"], result["stdout"]) == (7, "hi\n")


def test_a_timeout_fires_though_a_grandchild_holds_the_pipe_and_leaves_no_descendant(sandbox):
    began = time.monotonic()
    script = "(setsid sleep 100001 &); echo started; sleep 100002"
    result = sandbox.exec("sh", "-c", script, timeout_s=2)

    assert 2 <= time.monotonic() - began < patience(15)
    assert (result["timed_out"], result["stdout"]) == (True, "started\n")
    assert not has_process(sandbox, "sleep 10000[12]")


def test_a_signal_can_be_caught_and_a_fatal_one_is_reported(sandbox):
    script = "trap 'echo caught' USR1; echo ready; while :; do sleep 0.1; done"
    command = sandbox.start("sh", "-c", script)
    command.wait_for_output(b"ready")
    command.signal("SIGUSR1")
    command.wait_for_output(b"caught")

    command.signal(15)
    exit = command.output().last.data
    assert (exit["exit_code"], exit["signal"], exit["timed_out"]) == (143, 15, False)
    assert command.info()["exit"] == exit


def test_sigkill_ends_descendants_that_left_the_process_group(sandbox):
    command = sandbox.start("sh", "-c", "setsid sleep 100000 & wait")
    wait_until(lambda: has_process(sandbox, "sleep 100000"), "the descendant runs")
    command.signal("KILL")
    assert command.output().last.data["signal"] == 9
    assert not has_process(sandbox, "sleep 100000")


def test_exec_keeps_the_start_of_too_much_output_and_lets_the_command_finish(sandbox):
    script = f"echo start; yes {'x' * 99} | head -c {EXEC_OUTPUT_BYTES + MIB}; echo end >&2; exit 7"
    result = sandbox.exec("sh", "-c", script)
    assert (result["truncated"], result["exit_code"], result["stderr"]) == (True, 7, "end\n")
    assert (result["stdout"][:7], len(result["stdout"])) == ("start\nx", EXEC_OUTPUT_BYTES)


@pytest.mark.extra
def test_a_command_that_runs_out_of_memory_says_so_and_harms_no_other(sandbox):
    bystander = sandbox.start("cat", open_stdin=True)
    result = sandbox.exec("tail", "/dev/zero")
    assert (result["out_of_memory"], result["exit_code"]) == (True, 137)
    bystander.send(b"alive", close=True)
    assert bystander.output().stdout == b"alive"


@pytest.mark.extra
def test_files_and_kill_answer_with_all_cpu_and_memory_in_use(api):
    # A capture would interrupt `fallocate`, which on a slow host outlasts the default interval.
    sandbox = api.create(checkpoint_interval_s=0)
    # The ballast takes nearly all the memory, and `tail` is killed for the rest, again and again.
    script = """
        echo -1000 >/proc/self/oom_score_adj
        mount -o remount,size=100% /dev/shm
        limit=$(cat /sys/fs/cgroup/workload/memory.max)
        fallocate -l $((limit - 20000000)) /dev/shm/ballast || exit
        for _ in 1 2 3 4 5 6 7 8; do while :; do :; done & done
        while :; do (echo 1000 >/proc/self/oom_score_adj; exec tail /dev/zero); done
    """
    hog = sandbox.start("sh", "-c", script, user="root")
    hog.wait_for_output(b"Killed")
    assert sandbox.stat("/dev/shm/ballast")["size"] > 0.6 * MEMORY_MIB * MIB

    sandbox.write("note", b"x" * MIB)
    assert sandbox.read("note") == b"x" * MIB
    assert hog.info()["exit"] is None
    hog.signal("KILL")
    assert hog.output().last.data["signal"] == 9
    sandbox.remove("/dev/shm/ballast", user="root")
    assert sandbox.run("echo", "usable") == "usable"


@pytest.mark.extra
def test_one_command_too_many_is_refused_until_another_ends(sandbox):
    commands = [sandbox.start("sleep", "100000") for _ in range(RUNNING_COMMANDS)]
    with refused("too_many_requests") as refusal:
        sandbox.exec("true")
    assert str(RUNNING_COMMANDS) in refusal.value.detail

    listed = sandbox.api.items(f"{sandbox.path}/commands")
    assert sorted(item["id"] for item in listed) == sorted(command.id for command in commands)
    commands[0].signal("KILL")
    commands[0].output()
    assert sandbox.run("echo", "room") == "room"


def test_metrics_follow_what_the_guest_does(sandbox):
    before = sandbox.metrics()
    sandbox.write("upload", bytes(4 * MIB))
    sandbox.sh("head -c 32M /dev/zero >/dev/shm/held; fallocate -l 64M big")
    sandbox.read("upload")
    sandbox.start("sleep", "100000")
    after = sandbox.metrics()

    def rise(figure):
        return after[figure] - before[figure]

    assert 0.8 * MEMORY_MIB * MIB < after["memory_total_bytes"] <= MEMORY_MIB * MIB
    assert 0.9 < after["disk_total_bytes"] / (sandbox.info()["disk_mib"] * MIB) <= 1
    assert rise("cpu_seconds") > 0
    assert rise("memory_used_bytes") > 24 * MIB
    assert rise("disk_used_bytes") >= 64 * MIB
    assert rise("network_received_bytes") >= 4 * MIB
    assert rise("network_sent_bytes") >= 4 * MIB
    assert (before["running_commands"], after["running_commands"]) == (0, 1)
