"""The command line, driven as a user drives it."""

import fcntl
import json
import os
import pwd
import random
import secrets
import select
import shutil
import signal
import socket
import stat
import struct
import subprocess
import termios
from contextlib import ExitStack
from hashlib import sha256
from pathlib import Path
from subprocess import DEVNULL, PIPE

import pytest
from harness import BINARY, EXAMPLES, MEMORY_MIB, MIB, VMM, host, patience, wait_until

RUN = ("run", "--memory-mib", str(MEMORY_MIB))
AWKWARD_NAMES = ["two words", 'it\'s "quoted"', "new\nline", "café ☕", "a&b=c?#%41+", "-rf"]


class Warren:
    """Runs `warren` in a folder, and ends whatever is still running when the test is over."""

    def __init__(self, program, environment, folder, cleanup, **options):
        self.program = program
        self.environment = environment
        self.folder = folder
        self.cleanup = cleanup
        self.options = options

    def start(self, *arguments, env=None, **options):
        streams = {"stdin": DEVNULL, "stdout": PIPE, "stderr": PIPE}
        process = subprocess.Popen(
            [*self.program, *map(str, arguments)],
            env=self.environment | (env or {}),
            cwd=self.folder,
            **streams | self.options | options,
        )
        self.cleanup.enter_context(process)
        self.cleanup.callback(process.kill)
        return process

    def __call__(self, *arguments, status=0, input=None, **options):
        """Returns stdout and stderr, as text unless there is `input`."""
        if input is not None:
            options["stdin"] = PIPE
        out, err = finish(self.start(*arguments, **options), status, input)
        return (out, err) if input is not None else (out.decode(), err.decode())

    def out(self, *arguments, **options):
        return self(*arguments, **options)[0].removesuffix("\n")

    def json(self, *arguments, **options):
        return json.loads(self.out("--json", *arguments, **options))

    def started(self, *arguments, **options):
        """Returns once the command has printed `ready`."""
        process = self.start(*arguments, bufsize=0, **options)
        assert process.stdout.readline() == b"ready\n", process.stderr.read()
        return process


def finish(process, status=0, input=None):
    out, err = process.communicate(input, timeout=patience(200))
    assert process.returncode == status, err
    return out, err


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def warren(server, api, tmp_path, cleanup):
    """With the key of the test's own project."""
    environment = server.environment(WARREN_URL=api.url, WARREN_API_KEY=api.key)
    return Warren([BINARY], environment, tmp_path, cleanup)


def local_warren(server, folder, cleanup):
    """With nothing but a data directory."""
    return Warren(server.command_line(), server.environment(), folder, cleanup)


def assert_nothing_is_left(api):
    assert api.sandboxes() == []
    assert api.items("/v1/checkpoints") == []


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def record(server):
    return json.loads((server.data_dir / "server.json").read_text())


class TestRun:
    @pytest.mark.smoke
    def test_a_csv_goes_in_and_its_summary_comes_out(self, warren, api, tmp_path):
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

    def test_outputs_that_exist_come_out_after_a_failing_command(self, warren, api, tmp_path):
        (tmp_path / "absent").write_text("from before")
        outputs = ("--out", "absent", "--out", "log:logs/first")
        _, err = warren(*RUN, *outputs, "--", "sh", "-c", "echo why >log; exit 3", status=3)
        assert (tmp_path / "logs/first").read_text() == "why\n"
        assert (tmp_path / "absent").read_text() == "from before"
        assert '"absent"' in err
        warren(*RUN, "--out", "absent", "--", "true", status=125)
        assert_nothing_is_left(api)

    def test_folders_travel_with_their_modes_and_awkward_names(self, warren, tmp_path):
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

    def test_an_output_that_cannot_be_saved_keeps_the_sandbox(self, warren, api, tmp_path):
        (tmp_path / "result").mkdir()
        _, err = warren(*RUN, "--out", "result", "--", "sh", "-c", "echo 42 >result", status=125)
        (kept,) = api.sandboxes()
        assert f"kept the sandbox {kept.id}" in err
        assert kept.read("result") == b"42\n"
        assert (kept.info()["timeout_s"], kept.info()["paused_retention_s"]) == (0, 0)
        assert os.listdir(tmp_path) == ["result"]

    def test_keep_leaves_an_ordinary_sandbox(self, warren, api):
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
    def test_bad_arguments_start_nothing(self, new_server, tmp_path, cleanup, arguments, cause):
        server = new_server()
        assert cause in local_warren(server, tmp_path, cleanup)("run", *arguments, status=125)[1]
        assert not server.data_dir.exists()

    def test_a_closed_stdout_ends_the_run_quietly(self, warren, api):
        process = warren.started(*RUN, "--", "yes", "ready")
        process.stdout.close()
        assert process.wait(patience()) == 128 + signal.SIGPIPE
        assert process.stderr.read() == b""
        assert_nothing_is_left(api)

    def test_ctrl_c_reaches_the_command_and_a_second_one_kills_it(self, warren, api):
        script = "trap 'echo caught' INT; echo ready; while :; do sleep 1; done"
        process = warren.started(*RUN, "--", "sh", "-c", script)
        process.send_signal(signal.SIGINT)
        assert process.stdout.readline() == b"caught\n"
        process.send_signal(signal.SIGINT)
        finish(process, 128 + signal.SIGKILL)
        assert_nothing_is_left(api)

    def test_ctrl_c_while_the_sandbox_starts_leaves_nothing(self, warren, api):
        # A size that nothing else uses has to boot, which leaves time to interrupt.
        process = warren.start("run", "--memory-mib", "301", "--", "sleep", "1000")
        wait_until(api.sandboxes, "the sandbox is being created")
        process.send_signal(signal.SIGINT)
        finish(process, 128 + signal.SIGINT)
        wait_until(lambda: not api.sandboxes(), "the sandbox is deleted")

    def test_ctrl_c_during_a_copy_leaves_nothing(self, warren, api):
        process = warren.start(*RUN, "--in", "/dev/stdin:data", "--", "true", stdin=PIPE)
        # More than a pipe holds, so the copy has begun once this returns.
        process.stdin.write(bytes(MIB))
        process.send_signal(signal.SIGINT)
        assert process.wait(patience()) == 128 + signal.SIGINT
        assert_nothing_is_left(api)

    def test_the_sandbox_of_a_killed_run_deletes_itself_though_it_is_busy(self, warren, api):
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
    def test_output_is_whole_across_a_restart_of_the_server(self, warren, server, api, how):
        script = "echo ready; seq 1000; until [ -e go ]; do sleep 0.2; done; seq 1001 2000; exit 7"
        process = warren.started(*RUN, "--", "sh", "-c", "cat; " + script)
        server.stop(how)
        server.start()
        (sandbox,) = api.sandboxes()
        sandbox.wait_for(state="running")
        sandbox.write("go", b"")
        assert finish(process, 7)[0].split() == [b"%d" % n for n in range(1, 2001)]
        assert_nothing_is_left(api)


class TestExec:
    def test_the_status_is_the_commands_or_says_whose_fault_it_was(self, warren, sandbox):
        warren("exec", sandbox.id, "--", "sh", "-c", "exit 42", status=42)
        warren("exec", sandbox.id, "--", "sh", "-c", "kill -TERM $$", status=143)
        warren("exec", sandbox.id, "--", "no-such-program", status=127)
        warren("exec", sandbox.id, "--timeout", "1", "--", "sleep", "1000", status=124)
        assert "nowhere" in warren("exec", "nowhere", "--", "true", status=125)[1]
        warren("exec", status=125)
        warren("ls", "--no-such-flag", status=2)

    def test_user_folder_and_variables_are_passed(self, warren, sandbox):
        flags = ("-u", "root", "-w", "/tmp", "-e", "A=b=c", "-e", "MINE")
        script = "echo $(whoami) $PWD $A $MINE"
        out = warren.out("exec", sandbox.id, *flags, "sh", "-c", script, env={"MINE": "ours"})
        assert out == "root /tmp b=c ours"

    def test_large_binary_input_comes_back_unchanged(self, warren, sandbox):
        data = random.Random(1).randbytes(9 * MIB + 1)
        out, _ = warren("exec", sandbox.id, "--", "cat", input=data)
        assert sha256(out).digest() == sha256(data).digest()

    def test_input_may_be_empty_unread_or_never_closed(self, warren, sandbox):
        assert warren.out("exec", sandbox.id, "--", "cat") == ""
        assert warren("exec", sandbox.id, "head", "-c2", input=b"y" * 4 * MIB)[0] == b"yy"
        assert warren.start("exec", sandbox.id, "true", stdin=PIPE).wait(patience()) == 0

    def test_sigterm_reaches_the_command(self, warren, sandbox):
        script = "trap 'exit 9' TERM; echo ready; sleep 1000 & wait"
        process = warren.started("exec", sandbox.id, "--", "sh", "-c", script)
        process.terminate()
        finish(process, 9)

    def test_a_pause_that_was_asked_for_is_not_undone(self, warren, sandbox):
        script = "cat; echo ready; sleep 1000"
        process = warren.started("exec", sandbox.id, "--", "sh", "-c", script)
        sandbox.pause()
        assert b"paused" in finish(process, 125)[1]
        assert sandbox.info()["state"] == "paused"


class Terminal:
    """`warren` on a terminal of its own."""

    def __init__(self, warren, *arguments):
        self.master, self.slave = os.openpty()
        warren.cleanup.callback(os.close, self.master)
        warren.cleanup.callback(os.close, self.slave)
        self.resize(rows=30, cols=100)
        self.settings = termios.tcgetattr(self.slave)
        self.seen = b""
        self.process = warren.start(
            *arguments,
            **dict.fromkeys(["stdin", "stdout", "stderr"], self.slave),
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )

    def resize(self, rows, cols):
        fcntl.ioctl(self.master, termios.TIOCSWINSZ, struct.pack("4H", rows, cols, 0, 0))

    def type(self, keys):
        os.write(self.master, keys.encode())

    def expect(self, text):
        while text.encode() not in self.seen:
            assert select.select([self.master], [], [], patience())[0], f"only saw {self.seen}"
            self.seen += os.read(self.master, 4096)
        self.seen = self.seen.partition(text.encode())[2]

    @property
    def is_as_it_was(self):
        return termios.tcgetattr(self.slave) == self.settings


class TestTerminal:
    def test_a_shell_gets_keys_and_sizes_and_gives_the_terminal_back(self, warren, sandbox):
        terminal = Terminal(warren, "shell", sandbox.id)
        terminal.expect("$ ")
        assert not terminal.is_as_it_was
        terminal.type("until [ $(tput cols) = 132 ]; do stty size; sleep 0.2; done; stty size\r")
        terminal.expect("30 100")
        terminal.resize(rows=50, cols=132)
        terminal.expect("50 132")
        terminal.type("sh -c 'echo $((6 * 7))nd; exec sleep 1000'\r")
        terminal.expect("42nd")
        terminal.type("\x03")
        terminal.expect("$ ")
        terminal.type("exit 5\r")
        assert terminal.process.wait(patience()) == 5
        assert terminal.is_as_it_was

    def test_the_terminal_is_given_back_after_a_signal_or_a_failure(self, warren, sandbox):
        for end, status in [(subprocess.Popen.terminate, 143), (lambda _: sandbox.delete(), 125)]:
            terminal = Terminal(warren, "exec", "-t", sandbox.id, "sh")
            terminal.expect("$ ")
            end(terminal.process)
            assert terminal.process.wait(patience()) == status
            assert terminal.is_as_it_was

    def test_piped_input_ends_on_a_terminal_too(self, warren, sandbox):
        out, _ = warren("exec", "-t", sandbox.id, "wc", "-c", input=b"no newline")
        assert out.endswith(b"10\r\n")


class TestCp:
    def test_awkward_names_go_in_and_come_out(self, warren, sandbox, tmp_path):
        (tmp_path / "back").mkdir()
        for name in AWKWARD_NAMES:
            (tmp_path / name).write_text(name)
            warren("cp", f"./{name}", f"{sandbox.id}:/tmp")
            assert sandbox.read(f"/tmp/{name}") == name.encode()
            warren("cp", f"{sandbox.id}:/tmp/{name}", "back")
            assert (tmp_path / "back" / name).read_text() == name
        assert warren.out("cp", f"{sandbox.id}:/tmp/-rf", "/dev/stdout") == "-rf"

    def test_a_guests_links_reach_nothing_outside_the_named_folder(self, warren, sandbox, tmp_path):
        outside = tmp_path / "outside"
        outside.mkdir()
        (outside / "precious").write_text("safe")
        sandbox.sh(
            f"mkdir loot; cd loot; ln -s {outside} door; ln -s ../outside/precious note\n"
            "ln -s /etc/hostname ../pointer; cp /bin/true setuid; chmod 6755 setuid; mkfifo fifo"
        )
        assert "door" in warren("cp", f"{sandbox.id}:loot", ".")[1]
        assert os.listdir(tmp_path / "loot") == ["setuid"]
        assert mode(tmp_path / "loot/setuid") == 0o755

        # Now the links are ours, and the guest has files where they stand.
        (tmp_path / "loot/door").symlink_to(outside)
        (tmp_path / "pointer").symlink_to(outside / "precious")
        sandbox.sh("cd loot; rm door; mkdir door; echo evil >door/precious")
        assert "in the way" in warren("cp", f"{sandbox.id}:loot", ".", status=1)[1]
        warren("cp", f"{sandbox.id}:pointer", ".")
        assert (tmp_path / "pointer").read_bytes() == sandbox.read("/etc/hostname")
        assert os.listdir(outside) == ["precious"]
        assert (outside / "precious").read_text() == "safe"

    def test_an_interrupted_copy_leaves_the_old_file_and_no_draft(self, warren, sandbox, tmp_path):
        sandbox.run("truncate", "--size", "100G", "huge")
        (tmp_path / "huge").write_text("old")
        process = warren.start("cp", f"{sandbox.id}:huge", ".")
        wait_until(lambda: len(os.listdir(tmp_path)) == 2, "the copy has begun")
        process.send_signal(signal.SIGINT)
        finish(process, 128 + signal.SIGINT)
        assert os.listdir(tmp_path) == ["huge"]
        assert (tmp_path / "huge").read_text() == "old"


class TestState:
    def test_a_mistake_is_seen_undone_and_forked(self, warren, api, tmp_path):
        id = warren.out("create", "--name", "box", "--memory-mib", MEMORY_MIB, "-e", "WORD=hi")
        warren("exec", "box", "sh", "-c", "echo $WORD >notes; echo 1 >count")
        checkpoint = warren.out("checkpoint", "box", "--name", "before")
        warren("exec", "box", "sh", "-c", "rm notes; echo 22 >count; touch 'new\x1b[2J'")
        assert warren.out("diff", "box", "before", "--path", "/home/user").splitlines() == [
            "M /home/user/count",
            r"A /home/user/new\u{1b}[2J",
            "D /home/user/notes",
        ]
        warren("cp", "--checkpoint", "before", "box:notes", ".")
        assert (tmp_path / "notes").read_text() == "hi\n"

        assert "to undo" in warren("rollback", "box", "before")[1]
        assert warren.json("pause", "box")["state"] == "paused"
        assert warren.out("ls", "--state", "paused", "--quiet") == id
        assert warren.json("resume", "box")["generation"] == 2
        copies = warren.out("fork", "box", "--count", 2, "--name", "try").split()
        assert warren.json("inspect", "try-2")["id"] == copies[1]
        assert warren.out("exec", "try-2", "cat", "notes") == "hi"

        assert checkpoint in warren.out("checkpoints", "box")
        assert "nowhere" in warren("rm", "nowhere", "box", *copies, status=1)[1]
        assert [kept["id"] for kept in warren.json("checkpoints")["items"]] == [checkpoint]
        warren("checkpoints", "--rm", checkpoint)
        assert_nothing_is_left(api)

    def test_labels_filter_and_cannot_drive_the_terminal(self, warren, sandbox):
        label = "a&b\x1b]0;owned\x07\x9b"
        sandbox.update(metadata={"team": label})
        for command in [("ls", "--metadata", f"team={label}"), ("inspect", sandbox.id)]:
            for shown in warren.out(*command), warren.out("--json", *command):
                assert sandbox.id in shown
                assert shown.replace("\n", "").isprintable()
        assert warren.out("ls", "-q", "--metadata", "team=a") == ""

    def test_projects_keys_and_lists(self, server, api, tmp_path, cleanup):
        warren = local_warren(server, tmp_path, cleanup)
        name = f"cli-{secrets.token_hex(4)}"
        warren("project", "create", name, "--sandboxes", 3, "--memory-mib", 100)
        project = warren.json("project", "set", name, "--sandboxes", "none", "--storage-mib", 7)
        assert project["quotas"] == {"sandboxes": None, "memory_mib": 100, "storage_mib": 7}

        key = warren.json("key", "create", "--project", name, "--expires-in", 600)
        theirs = {"WARREN_API_KEY": key["key"]}
        assert warren.json("project", "ls", env=theirs)["items"] == [project]
        assert warren.json("usage", "--from", "2020-01-01", env=theirs)["sandboxes"] == 0
        assert "admin" in warren("node", "ls", env=theirs, status=1)[1]
        assert key["id"] in warren.out("key", "ls")
        warren("key", "rm", key["id"])
        assert "key" in warren("ls", env=theirs, status=1)[1]
        warren("project", "rm", name)
        assert name not in warren.out("project", "ls")
        assert VMM in warren.out("node", "ls")
        assert "base" in warren.out("template", "ls")


class TestChoosingAServer:
    def test_a_url_needs_a_key(self, warren):
        assert "WARREN_API_KEY" in warren("ls", env={"WARREN_API_KEY": ""}, status=1)[1]

    def test_loopback_never_goes_through_a_proxy(self, warren):
        with socket.socket() as refusing:
            refusing.bind(("127.0.0.1", 0))
            proxy = f"http://127.0.0.1:{refusing.getsockname()[1]}"
            variables = {"http_proxy": proxy, "ALL_PROXY": proxy, "no_proxy": "", "NO_PROXY": ""}
            assert warren.json("ls", env=variables)["items"] == []
            assert proxy in warren("ls", env={"WARREN_URL": proxy}, status=1)[1]

    def test_completions_offer_no_hidden_command(self, warren):
        script = warren.out("completions", "bash")
        subprocess.run(["bash", "-n"], input=script, text=True, check=True)
        assert "rollback" in script and "elevated" not in script


class TestLocalServer:
    def test_a_second_server_is_refused_and_setup_disturbs_nothing(self, server, sandbox):
        vm = server.vm_of(sandbox)
        second = server.cli("serve", check=False)
        assert second.returncode == 1 and "another server" in second.stderr
        assert "all is set up" in server.cli("setup").stderr
        server.stop(signal.SIGQUIT)
        assert "all is set up" in server.cli("setup").stderr
        assert host.is_running(vm.pid)

    def test_qemu_listens_beyond_loopback_only_when_told_to(self, new_server):
        server = new_server()
        for flag in "--listen", "--data-listen":
            done = server.cli("serve", "--vmm", "qemu", flag, "0.0.0.0:0", check=False)
            assert done.returncode == 1 and "--allow-emulation-beyond-loopback" in done.stderr

    def test_doctor_changes_nothing_and_fails_only_on_a_problem(self, new_server):
        server = new_server()
        assert json.loads(server.cli("doctor", "--json").stdout)["vmm"] == VMM
        broken = ("--vmm", "firecracker", "--firecracker", server.home / "absent")
        assert server.cli("doctor", *broken, check=False).returncode == 1
        assert not server.data_dir.exists()

    def test_clients_share_one_server_and_down_outlasts_its_crash(self, new_server, cleanup):
        server = new_server().restore()
        warren = local_warren(server, server.home, cleanup)
        clients = [warren.start("ls") for _ in range(4)]
        assert sum(b"Starting the local server" in finish(client)[1] for client in clients) == 1
        id = warren.out("create", "--memory-mib", MEMORY_MIB)
        warren("exec", id, "sh", "-c", "echo kept >/dev/shm/note")

        stale = record(server)
        host.kill(stale["pid"])
        bystander = cleanup.enter_context(subprocess.Popen(["sleep", "1000"]))
        cleanup.callback(bystander.kill)
        (server.data_dir / "server.json").write_text(json.dumps(stale | {"pid": bystander.pid}))
        warren("down")
        assert bystander.poll() is None
        assert server.vmm_processes() == []
        assert host.mounts_under(server.data_dir) == []

        assert warren.json("inspect", id)["state"] == "paused"
        assert warren.out("exec", id, "cat", "/dev/shm/note") == "kept"
        warren("down")
        assert server.vmm_processes() == []
        assert not (server.data_dir / "server.json").exists()

    def test_an_ordinary_user_needs_only_sudo(self, new_server, cleanup):
        server = new_server().restore()
        warren, account, sudoers = ordinary_user(server, cleanup)
        for example in "orders.csv", "summarize.py":
            shutil.copy(EXAMPLES / example, warren.folder)
        files = ("--in", "orders.csv", "--in", "summarize.py", "--out", "summary.json")
        warren(*RUN, *files, "--", "python3", "summarize.py", "orders.csv")
        summary = warren.folder / "summary.json"
        assert json.loads(summary.read_text()) and summary.stat().st_uid == account.pw_uid
        assert record(server)["url"] == server.url, "WARREN_LISTEN did not get through sudo"
        (kept,) = (warren.folder / "state/warren").iterdir()
        assert mode(kept) == 0o600
        key = json.loads(kept.read_text())["key"]
        assert key != server.admin.key

        rule = sudoers.read_text()
        sudoers.write_text("")
        assert warren.json("ls")["items"] == []
        assert "not running as root" in warren.out("doctor")

        host.kill(record(server)["pid"])
        port = int(server.address.rpartition(":")[2])
        with socket.create_server(("127.0.0.1", port)) as successor:
            assert "sudo" in warren("ls", status=1)[1]
            assert not select.select([successor], [], [], 0)[0], "the port's new owner was called"

        sudoers.write_text(rule)
        warren("ls")
        assert json.loads(kept.read_text())["key"] == key
        warren("down")
        assert not (server.data_dir / "server.json").exists()


def ordinary_user(server, cleanup):
    """A new account that may run `warren` through sudo, and nothing else."""
    name = f"warren-{secrets.token_hex(4)}"
    home = server.home / "home"
    server.home.chmod(0o755)
    program = shutil.copy(BINARY, server.home / "warren")
    subprocess.run(["useradd", "--create-home", "--home-dir", home, name], check=True)
    cleanup.callback(subprocess.run, ["userdel", "--force", name], check=True)
    sudoers = Path("/etc/sudoers.d") / name
    sudoers.touch(0o440)
    cleanup.callback(sudoers.unlink)
    sudoers.write_text(f"{name} ALL=(root) NOPASSWD: {program}\n")
    # sudo may reset the limit by which the harness knows a server's processes.
    cleanup.callback(server.cli, "down")

    account = pwd.getpwnam(name)
    environment = server.environment(HOME=str(home), XDG_STATE_HOME=str(home / "state"))
    identity = {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": []}
    # With no terminal, sudo fails where it would ask for a password.
    warren = Warren([program], environment, home, cleanup, start_new_session=True, **identity)
    return warren, account, sudoers
