"""`warren set`, `warren env`, and flags that once did nothing."""

import json

from .program import RUN


def test_set_changes_what_it_names_and_nothing_else(warren, api):
    sandbox = api.create(env={"A": "1", "B": "2"}, metadata={"x": "1", "y": "2"}, undo=False)
    assert "say what to change" in warren("set", sandbox.id, status=1)[1]
    assert "both" in warren("set", sandbox.id, "-e", "A=1", "--unset-env", "A", status=1)[1]
    changes = ["--name", "new", "-e", "C=3", "--unset-env", "A", "--undo", "--idle-timeout", "77"]
    changed = warren.json("set", sandbox.id, *changes, "--metadata", "z=3", "--unset-metadata", "x")
    wanted = {"name": "new", "metadata": {"y": "2", "z": "3"}, "undo": True, "idle_timeout_s": 77}
    assert wanted.items() <= changed.items() and changed["auto_resume"]
    assert sandbox.sh("echo ${A-unset} $B $C") == "unset 2 3"

    (fork,) = sandbox.fork(env={"B": None})
    assert fork.sh("echo ${B-unset} $C") == "unset 3"

    sandbox.pause()
    assert "--no-memory" in warren("resume", "new", "--memory-mib", "768", status=1)[1]
    warren("resume", "new", "--memory-mib", changed["memory_mib"])


def test_exec_and_run_print_a_result_as_json(warren, sandbox):
    for command in (("exec", sandbox.id), RUN):
        script = ("--json", "--", "sh", "-c", "cat; echo err >&2; exit 3")
        result = json.loads(warren(*command, *script, input=b"in", status=3)[0])
        assert (result["stdout"], result["stderr"], result["exit_code"]) == ("in", "err\n", 3)
    assert "terminal" in warren("exec", "--json", "-t", sandbox.id, "true", status=125)[1]


def test_env_prints_the_server_and_the_key(warren, api):
    assert warren.json("env") == {"WARREN_URL": api.url, "WARREN_API_KEY": api.key}
    assert warren.out("env").startswith("export WARREN_API_KEY=")
