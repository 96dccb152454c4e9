"""Undo lands where it says, or refuses."""

import random

import pytest
from harness import MIB, Sandbox, refused, witness


def undone(sandbox):
    return [step["n"] for step in sandbox.steps() if step["undone"]]


@pytest.mark.smoke
def test_undo_brings_back_files_and_memory_and_can_itself_be_undone(sandbox):
    witness.start(sandbox, 1, 2, 3)
    sandbox.run("true")
    result = sandbox.undo(steps=2)
    assert (result["undone"], result["outside"]) == ([3, 4, 5], [])
    assert sandbox.step(2)["started_at"] <= result["memory_at"] <= sandbox.step(3)["started_at"]
    assert result["sandbox"]["generation"] == 2
    assert witness.verified_steps(sandbox) == (1,)
    assert undone(sandbox) == [3, 4, 5]

    sandbox.rollback(result["sandbox"]["kept_checkpoint_id"])
    assert undone(sandbox) == [6]
    assert witness.verified_steps(sandbox) == (1, 2, 3)


def test_the_first_step_is_undone_to_the_template_and_then_nothing_is_left(sandbox):
    sandbox.write("file", b"")
    sandbox.pause()
    assert sandbox.undo()["undone"] == [1]
    assert sandbox.sh("ls; hostname") == sandbox.id
    with refused("step_not_found"):
        sandbox.undo()
    with refused("invalid_request"):
        sandbox.undo(steps=1, before=1)


def test_a_rollback_keeps_the_steps_that_it_takes_back(sandbox):
    sandbox.sh("echo good >file")
    sandbox.checkpoint(name="good")
    sandbox.sh("echo guilty; rm file")
    sandbox.rollback("good")
    assert undone(sandbox) == [2]
    assert sandbox.step(2)["output"] == "guilty\n"


@pytest.mark.extra
def test_what_a_job_wrote_and_a_process_that_was_left_are_in_the_state_before_a_step(sandbox):
    sandbox.sh("sleep 1000 >/dev/null 2>&1 &")
    job = sandbox.start(
        "sh", "-c", "read x; echo by the job >log; echo done; read x", open_stdin=True
    )
    sandbox.write("file", b"")
    sandbox.steps()
    job.send(b"\n")
    job.wait_for_output(b"done")
    sandbox.sh("rm log; pkill sleep")
    assert sandbox.undo()["undone"] == [4]
    assert sandbox.sh("cat log; pgrep -c sleep") == "by the job\n1"


def test_a_state_that_is_gone_is_refused_and_no_other_is_taken(api):
    sandbox = api.create(undo=False, checkpoint_interval_s=0)
    sandbox.write("a", b"")
    assert sandbox.checkpoints() == []
    sandbox.update(undo=True)
    sandbox.write("b", b"")
    sandbox.write("c", b"")
    api.delete(f"/v1/checkpoints/{sandbox.step(2)['checkpoint_id']}")
    assert [step["can_undo"] for step in sandbox.steps()] == [False, True, False]
    for attempt in sandbox.undo, lambda: sandbox.undo(before=1), lambda: sandbox.fork(before=3):
        with refused("state_gone"):
            attempt()
    assert sandbox.info()["generation"] == 1
    sandbox.undo(before=2)
    assert sandbox.sh("ls") == "a"


@pytest.mark.extra
def test_the_newest_hundred_states_are_kept_and_older_ones_are_thinned(sandbox):
    for number in range(130):
        sandbox.write("file", str(number).encode())
    kept = [step["can_undo"] for step in sandbox.steps()]
    assert all(kept[-100:]) and 0 < sum(kept[:-100]) < 20
    sandbox.undo(steps=100)
    assert sandbox.read("file") == b"29"


@pytest.mark.extra
def test_at_the_quota_the_oldest_states_go_and_no_request_fails(server):
    api = server.new_project(storage_mib=60)
    sandbox = api.create(checkpoint_interval_s=0)
    for _ in range(10):
        sandbox.sh("dd if=/dev/urandom of=file bs=1M count=10 conv=notrunc 2>&1")
    kept = [step["can_undo"] for step in sandbox.steps()[1:]]
    assert kept == sorted(kept) and not kept[0] and kept[-1]
    sandbox.checkpoint()
    api.create()
    assert sum(it["stored_bytes"] for it in sandbox.checkpoints()) < 75 * MIB
    api.delete_everything()


@pytest.mark.extra
def test_promote_keeps_the_best_fork_under_the_originals_identity(api):
    original = witness.start(api.create(name="original"), 1)
    port = api.post(f"{original.path}/ports", port=8000)
    best, worse = original.fork(count=2, network={"allow": ["example.com"]})
    witness.step(original, 2)
    for number in 3, 4:
        witness.step(best, number)
    promoted = original.promote(best)
    for fork in best, worse:
        fork.delete(purge=True)

    assert (promoted["name"], promoted["network"]["allow"]) == ("original", [])
    assert [it["url"] for it in api.items(f"{original.path}/ports")] == [port["url"]]
    history = [(step["sandbox_id"], step["undone"]) for step in original.steps()[2:]]
    assert history == [(original.id, True), (best.id, False), (best.id, False)]
    assert original.sh("hostname") == original.id
    assert witness.verified_steps(original) == (1, 3, 4)
    original.undo(before=5)
    assert witness.verified_steps(original) == (1, 3)
    original.rollback(promoted["kept_checkpoint_id"])
    assert witness.verified_steps(original) == (1, 2)
    with refused("invalid_request"):
        original.promote(original)


def test_a_sandboxs_own_key_reaches_no_ancestor_and_no_other_sandbox(server, api):
    parent = api.create()
    parent.sh("echo private | tee file")
    parent.remove("file")
    private = parent.step(1)["checkpoint_id"]
    [fork] = parent.fork()
    key = api.post("/v1/keys", sandbox=fork.id)["key"]
    own = Sandbox(server.client(key), fork.id)
    own.write("mine", b"")

    assert [step["n"] for step in own.steps()] == [3]
    for attempt in (
        lambda: own.step(1),
        lambda: own.undo(before=2),
        lambda: own.undo(steps=2),
        lambda: own.diff(step=1),
        lambda: own.diff(before=2),
    ):
        with refused("step_not_found"):
            attempt()
    for other in private, parent.id:
        with refused("checkpoint_not_found"):
            own.diff(to=other)
    with refused("forbidden"):
        own.promote(parent)
    assert own.undo()["undone"] == [3]

    # A step of its own on an ancestor's state does not open that state either.
    fork.rollback(private)
    fork.remove("file")
    with refused("state_gone"):
        own.undo()


class Model:
    """A sandbox as a dict of files, with a copy of it from before each step."""

    def __init__(self, sandbox, files, line):
        self.sandbox, self.files = sandbox, files
        # The steps that are not undone: each one's `n`, the files before it, and if it wrote.
        self.line = line
        self.replies = []
        sandbox.api.http.event_hooks["response"].append(self.note)

    def note(self, response):
        if "Warren-Step" in response.headers:
            self.replies.append(int(response.headers["Warren-Step"]))

    def do(self, method, arguments, files):
        """It asks for nothing more, so the next step meets this one's checkpoint under way."""
        method(*arguments)
        self.line = [*self.line, (self.replies[-1], self.files, files is not None)]
        self.files = self.files if files is None else files

    def before(self, at):
        return self.line[at][1], self.line[:at]

    def check(self):
        names = self.sandbox.names_in(".")
        found = {name: self.sandbox.read(name) for name in names if not name.startswith(".")}
        assert found == self.files
        live = [step for step in self.sandbox.steps() if not step["undone"]]
        assert [it["n"] for it in live if it["changed"]] == [
            n for n, _, wrote in self.line if wrote
        ]


@pytest.mark.smoke
@pytest.mark.extra
def test_random_steps_undos_pauses_and_forks_agree_with_a_model_of_the_files(api, seed, full):
    rng = random.Random(seed)
    models = [Model(api.create(), {}, [])]
    for number in range(300 if full else 45):
        model = rng.choice(models)
        sandbox, files = model.sandbox, model.files
        name, data = rng.choice("abc"), f"{number}\n".encode()
        writes = [at for at, (_, _, wrote) in enumerate(model.line) if wrote][-50:]
        match rng.choice([*["step"] * 5, "undo", "undo", "redo", "pause", "fork"]):
            case "step":
                steps = [
                    (["write", name, data], {**files, name: data}),
                    (
                        ["sh", f"echo {number} >>{name}"],
                        {**files, name: files.get(name, b"") + data},
                    ),
                    (["sh", "ls"], None),
                ]
                if name in files:
                    steps.append((["remove", name], {k: v for k, v in files.items() if k != name}))
                (method, *arguments), after = rng.choice(steps)
                model.do(getattr(sandbox, method), arguments, after)
                continue
            case "undo" if writes:
                count = rng.randint(1, min(3, len(writes)))
                sandbox.undo(steps=count)
                model.files, model.line = model.before(writes[-count])
            case "redo" if writes:
                result = sandbox.undo(before=model.line[rng.choice(writes)][0])
                sandbox.rollback(result["sandbox"]["kept_checkpoint_id"])
            case "pause":
                sandbox.pause()
            case "fork":
                at = rng.choice([None, *writes[-1:]])
                [fork] = sandbox.fork() if at is None else sandbox.fork(before=model.line[at][0])
                model = Model(fork, *((files, model.line) if at is None else model.before(at)))
                models.append(model)
                if len(models) > 2:
                    models.pop(0).sandbox.delete(purge=True)
        model.check()
    for model in models:
        model.check()
