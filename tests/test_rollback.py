"""Rollback, its undo, and the generation that gives it away."""

import pytest
from harness import refused, witness


@pytest.mark.smoke
def test_a_rollback_rewinds_memory_and_disk_and_can_be_undone(sandbox):
    witness.start(sandbox, 1).checkpoint(name="good")
    witness.step(sandbox, 2)

    rewound = sandbox.rollback("good")
    assert (rewound["id"], rewound["state"], rewound["generation"]) == (sandbox.id, "running", 2)
    assert witness.verified_steps(sandbox) == (1,)

    assert sandbox.rollback(rewound["kept_checkpoint_id"])["generation"] == 3
    assert witness.verified_steps(sandbox) == (1, 2)


def test_a_rollback_can_discard_the_state_that_it_leaves(sandbox):
    checkpoint = sandbox.checkpoint()
    sandbox.write("mistake", b"")
    assert sandbox.rollback(checkpoint["id"], keep_current=False)["kept_checkpoint_id"] is None
    assert "mistake" not in sandbox.names_in(".")
    assert [kept["id"] for kept in sandbox.checkpoints()] == [checkpoint["id"]]


@pytest.mark.extra
def test_the_pause_that_a_rollback_leaves_is_not_thinned(sandbox):
    sandbox.checkpoint(name="early")
    sandbox.write("gold", b"")
    sandbox.pause()
    kept = sandbox.rollback("early")["kept_checkpoint_id"]
    for _ in range(11):
        sandbox.pause()
        sandbox.resume()
    sandbox.rollback(kept)
    assert "gold" in sandbox.names_in(".")


def test_tokens_outlive_a_rollback(sandbox):
    command = sandbox.start("cat", open_stdin=True)
    command.send(b"kept ")
    checkpoint = sandbox.checkpoint()
    command.send(b"forgotten ", close=True)
    sandbox.rollback(checkpoint["id"])

    command.send(b"and again", close=True)
    assert command.output().stdout == b"kept and again"


def test_a_request_that_demands_an_old_generation_is_refused(api, sandbox):
    def touch(generation):
        demand = {"Warren-Generation": str(generation)}
        body = {"cmd": ["touch", f"made/{generation}"]}
        return api.request("POST", f"{sandbox.path}/exec", json=body, headers=demand)

    sandbox.sh("mkdir made")
    checkpoint = sandbox.checkpoint()
    assert touch(1).headers["Warren-Generation"] == "1"
    sandbox.rollback(checkpoint["id"])

    with refused("generation_mismatch"):
        touch(1)
    assert touch(2).headers["Warren-Generation"] == "2"
    assert sandbox.names_in("made") == ["2"]


def test_a_paused_sandbox_rolls_back_and_can_undo_that(sandbox):
    witness.start(sandbox, 1).checkpoint(name="good")
    witness.step(sandbox, 2)
    sandbox.pause()

    kept = sandbox.rollback("good")["kept_checkpoint_id"]
    assert witness.verified_steps(sandbox) == (1,)
    sandbox.rollback(kept)
    assert witness.verified_steps(sandbox) == (1, 2)


def test_a_fork_rolls_back_to_its_source_but_not_to_a_strangers_checkpoint(api, sandbox):
    witness.start(sandbox, 1).checkpoint(name="ancestor")
    witness.step(sandbox, 2)
    [fork] = sandbox.fork()
    source = fork.info()["checkpoint_id"]
    witness.step(fork, 3)

    with refused("checkpoint_not_found"):
        fork.rollback(api.create().checkpoint()["id"])
    assert witness.verified_steps(fork) == (1, 2, 3)
    fork.rollback(source)
    assert witness.verified_steps(fork) == (1, 2)
    fork.rollback("ancestor")
    assert witness.verified_steps(fork) == (1,)
