"""History, undo, bisect, promote and jobs, from the command line."""

import random
import re
import subprocess

import pytest
from harness import witness

from .program import finish

CHECK = """\
#!/bin/sh
# Every function must return its own number.
for file in src/*.sh; do
    . "./$file"
    name=$(basename "$file" .sh)
    test "$("$name")" = "${name#f}" || { echo "$name is wrong"; exit 1; }
done
"""
COMMIT = "git add -A && git -c user.name=Agent -c user.email=agent@example.com commit -qm"


@pytest.mark.host_only
@pytest.mark.extra
def test_bisect_finds_the_step_that_broke_a_repository_and_undo_takes_it_back(
    warren, api, seed, tmp_path
):
    sandbox = witness.start(api.create(name="box"), 1)
    sandbox.sh("git init -q app && mkdir app/src && echo 'f0() { echo 0; }' >app/src/f0.sh")
    sandbox.write("app/check", CHECK.encode(), mode="755")
    broken = random.Random(seed).randrange(5, 28)
    for number in range(1, 29):
        if number == broken:
            good = sandbox.sh("git log --oneline; cat check src/*", cwd="app")
            sandbox.sh("sed -i 's/echo 0/echo zero/' src/f0.sh", cwd="app")
            culprit = sandbox.steps()[-1]["n"]
            witness.step(sandbox, 2)
        elif number % 4 == 0:
            sandbox.exec("./check", cwd="app")
        elif number % 4 == 3:
            sandbox.sh(f"{COMMIT} 'Step {number}'", cwd="app")
        else:
            sandbox.write(f"app/src/f{number}.sh", f"f{number}() {{ echo {number}; }}\n".encode())
    steps = sandbox.steps()

    out, err = warren("bisect", "box", "-w", "app", "--", "./check")
    assert out == f"{culprit}  {steps[culprit - 1]['summary']}\n"
    assert err.count("\n") <= 9 and "now: fails (exit 1)" in err
    assert [it.id for it in api.sandboxes()] == [sandbox.id]
    assert (sandbox.steps(), sandbox.info()["generation"]) == (steps, 1)

    out, err = warren("undo", "box", "--before", culprit)
    assert f"undid {culprit}" in out and "to undo this: warren rollback box cp" in err
    assert witness.verified_steps(sandbox) == (1,)
    assert sandbox.sh("git log --oneline; cat check src/*", cwd="app") == good
    assert re.search(rf"^{culprit} .* ok +files,undone +sh -ec", warren.out("history", "box"), re.M)
    assert "f0 is wrong" in warren.out("history", "box", culprit + 5 - broken % 4)

    patch, _ = warren("diff", "box", "--path", "app", "--patch", input=b"")
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    subprocess.run(["git", "apply"], input=patch, cwd=tmp_path, check=True)
    subprocess.run(["./check"], cwd=tmp_path, check=True)
    here = subprocess.check_output("cat check src/*", shell=True, cwd=tmp_path, text=True)
    assert good.endswith(here.removesuffix("\n"))
    assert f"redid {culprit}" in warren.out("undo", "box", "--before", culprit + 1)


@pytest.mark.extra
def test_bisect_says_so_when_there_is_no_step_to_blame(warren, api):
    sandbox = api.create(network={"allow": ["example.com"]})
    assert "no step has changed" in warren("bisect", sandbox.id, "--", "true", status=1)[1]
    sandbox.write("file", b"")
    assert "passes now" in warren("bisect", sandbox.id, "--", "true", status=1)[1]
    # The name resolves in the sandbox, but not in its throwaway forks.
    lookup = ["sh", "-c", "getent hosts example.com || { echo no name; exit 1; }"]
    sandbox.run(*lookup)
    _, err = warren("bisect", sandbox.id, "--", *lookup, status=1)
    assert "fails in every state" in err and err.endswith("no name\n")


@pytest.mark.extra
def test_bisect_blames_no_step_for_what_a_job_did_after_it(warren, api):
    sandbox = api.create()
    job = sandbox.start(
        "sh", "-c", "read line; touch broken; echo done; read line", open_stdin=True
    )
    sandbox.write("innocent", b"")
    sandbox.steps()
    job.send(b"\n")
    job.wait_for_output(b"done")
    sandbox.write("later", b"")
    _, err = warren("bisect", sandbox.id, "--", "test", "!", "-e", "broken", status=1)
    assert "still passes after step 2" in err and "\n1  read line;" in err


def test_checkpoints_are_drawn_as_a_tree_with_notes_and_the_present(warren, api):
    api.create(name="box", undo=False, checkpoint_interval_s=0)
    warren("checkpoint", "box", "--name", "first", "--note", "tests pass")
    warren("checkpoint", "box", "--name", "second")
    warren("rollback", "box", "first")
    warren("fork", "box", "--checkpoint", "second", "--name", "try")
    assert "to undo this" in warren("promote", "box", "try")[1]
    rows = [re.split(" {2,}", line)[1:] for line in warren.out("checkpoints", "box").splitlines()]
    assert [row[:2] for row in rows[1:]] == [
        ["o first", "request"],
        ["├─o", "rollback"],
        ["o second", "request"],
        ["├─o", "rollback"],
        ["o", "promote"],
        ["@ now"],
    ]
    assert rows[1][-1] == "tests pass"


def test_a_job_is_started_listed_followed_and_killed(warren, api):
    sandbox = api.create(name="box")
    script = (
        "echo ready; echo warning >&2; until test -e go; do sleep 0.1; done; echo on; sleep 999"
    )
    job = warren.out("exec", "box", "--detach", "--", "sh", "-c", script)
    assert re.search(f"^{job} .* running +echo ready;", warren.out("ps", "box"), re.M)
    follower = warren.started("logs", "box", job, "--follow")
    assert follower.stderr.readline() == b"warning\n"
    assert warren("logs", "box", job) == ("ready\n", "warning\n")
    sandbox.write("go", b"")
    assert follower.stdout.readline() == b"on\n"

    warren("kill", "box", job)
    finish(follower)
    assert job not in warren.out("ps", "box")
    assert re.search(f"^{job} .* killed ", warren.out("ps", "box", "--all"), re.M)
    assert sandbox.sh("pgrep -c sleep || true") == "0"
    assert "has ended" in warren("kill", "box", job, "--signal", "TERM", status=1)[1]
