"""Kills the server or a VMM at seeded random moments, in every lifecycle operation.

`--seed` chooses the operations, victims and moments, and `--full` makes it 200 crashes.
"""

import itertools
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from harness import Refused, Sandbox, host, wait_until, witness

OPERATIONS = [
    "create",
    "pause",
    "resume",
    "checkpoint",
    "disk_checkpoint",
    "rollback",
    "fork",
    "delete",
]


class Trial:
    """One sandbox that lives through it all, and what the server has promised about it."""

    def __init__(self, server, api, chance):
        self.server, self.api, self.chance = server, api, chance
        self.numbers = itertools.count()
        # Steps' own checkpoints would hide the loss of one that was acknowledged.
        options = {"checkpoint_interval_s": 0, "undo": False, "on_crash": "rewind"}
        self.sandbox = witness.start(api.create(**options))
        self.steps = ()
        self.generation = 1
        # Acknowledged checkpoints, with and without memory, and the steps that each must hold.
        self.checkpoints = {self.sandbox.checkpoint()["id"]: ()}
        self.disks = {}
        # A recovery may go back to the last state that was acknowledged as saved, and no further.
        self.recoverable = {()}

    def round(self, operation, crash):
        """`crash` is given the begun operation, and returns it, ended, if it succeeded."""
        self.steps = witness.step(self.sandbox, next(self.numbers))
        self.recoverable.add(self.steps)
        getattr(self, operation)(crash)

        steps, generation = self.settle(self.sandbox), self.sandbox.info()["generation"]
        assert steps in (self.recoverable if generation > self.generation else {self.steps})
        self.steps, self.generation = steps, generation
        assert [sandbox.id for sandbox in self.api.sandboxes()] == [self.sandbox.id]

    def settle(self, sandbox):
        """Its verified steps, once it has got over the crash."""

        def answer():
            try:
                return [witness.verified_steps(sandbox)]
            except Refused as refusal:
                if refusal.code == "sandbox_failed":
                    sandbox.resume()
                elif refusal.code != "interrupted":
                    raise

        return wait_until(answer, f"{sandbox.id} answers")[0]

    def verify_and_delete(self, copy, steps):
        assert self.settle(copy) == steps
        copy.delete()

    def any_checkpoint(self):
        return self.chance.choice(list(self.checkpoints))

    def create(self, crash):
        source = self.any_checkpoint()
        if created := crash(self.api.post("/v1/sandboxes", checkpoint=source, on_crash="rewind")):
            self.verify_and_delete(
                Sandbox(self.api, created["sandbox_id"]), self.checkpoints[source]
            )

    def pause(self, crash):
        if crash(self.api.post(f"{self.sandbox.path}/pause")):
            self.recoverable = {self.steps}

    def resume(self, crash):
        self.sandbox.pause()
        self.recoverable = {self.steps}
        crash(self.api.post(f"{self.sandbox.path}/resume"))

    def checkpoint(self, crash):
        if saved := crash(self.api.post(f"{self.sandbox.path}/checkpoints")):
            self.checkpoints[saved["result"]["id"]] = self.steps
            self.recoverable = {self.steps}

    def disk_checkpoint(self, crash):
        # Of a copy, since a sandbox that recovered from it would have no witness.
        [copy] = self.sandbox.fork()
        steps = witness.step(copy, next(self.numbers))
        if saved := crash(self.api.post(f"{copy.path}/checkpoints", memory=False)):
            self.disks[saved["result"]["id"]] = steps
        copy.delete()

    def rollback(self, crash):
        target = self.any_checkpoint()
        if crash(self.api.post(f"{self.sandbox.path}/rollback", checkpoint=target)):
            self.steps = self.checkpoints[target]
            self.recoverable = {self.steps}

    def fork(self, crash):
        if forked := crash(self.api.post(f"{self.sandbox.path}/fork", count=2)):
            self.recoverable = {self.steps}
            for copy in forked["result"]["sandboxes"]:
                self.verify_and_delete(Sandbox(self.api, copy["id"]), self.steps)

    def delete(self, crash):
        [copy] = self.sandbox.fork()
        copy.checkpoint()
        # A checkpoint goes too, so that the crash may find the collector merging.
        if len(self.checkpoints) > 3:
            doomed = self.any_checkpoint()
            self.api.delete(f"/v1/checkpoints/{doomed}")
            del self.checkpoints[doomed]
        assert crash(self.api.request("DELETE", copy.path, params={"purge": True}).json())

    def verify_checkpoints(self):
        for checkpoint, steps in self.checkpoints.items():
            self.verify_and_delete(self.api.create(checkpoint=checkpoint), steps)
        for checkpoint, steps in self.disks.items():
            booted = self.api.create(checkpoint=checkpoint)
            assert witness.file_is_at(booted, steps)
            booted.delete()


def outcome(api, operation):
    """The ended operation if it succeeded."""
    try:
        return {**operation, "result": api.finish(operation)}
    except Refused as refusal:
        assert refusal.code in ("interrupted", "vm_failed"), refusal
        return None


@pytest.mark.one_machine("a cluster settles after a lease, not at a start")
@pytest.mark.extra
def test_no_crash_loses_an_acknowledged_checkpoint_or_leaks(
    server, api, full, seed, record_property
):
    chance = random.Random(seed)
    trial = Trial(server, api, chance)
    durations, tally = {}, Counter()

    def measure(operation):
        began = time.monotonic()
        result = api.finish(operation)
        durations[name] = time.monotonic() - began
        return {**operation, "result": result}

    def crash(operation):
        with ThreadPoolExecutor() as pool:
            client = pool.submit(outcome, api, operation)
            time.sleep(moment * durations[name])
            if victim == "server":
                server.kill()
            elif pids := sorted(server.vmm_processes()):
                host.kill(pids[int(which * len(pids))])
        if not server.running:
            server.start()
        ended = outcome(api, operation)
        if not isinstance(client.exception(), httpx.TransportError):
            assert client.result() == ended, "what the client was told no longer holds"
        tally["succeeded" if ended else "failed"] += 1
        return ended

    for name in OPERATIONS:
        trial.round(name, measure)

    # Every pair of operation and victim comes up before any comes up again.
    pairs = list(itertools.product(OPERATIONS, ["server", "vmm"]))
    rounds = itertools.chain.from_iterable(
        chance.sample(pairs, len(pairs)) for _ in itertools.count()
    )
    for name, victim in itertools.islice(rounds, 200 if full else 10):
        moment, which = chance.uniform(0, 1.2), chance.random()
        print(f"seed {seed}: killing the {victim} at {moment:.0%} of a {name}")
        trial.round(name, crash)

    trial.sandbox.delete()
    server.stop()
    server.clear_cache()
    server.start()
    trial.verify_checkpoints()
    api.delete_everything()
    server.assert_no_leaks()
    record_property(
        f"Crashes with seed {seed}",
        f"{tally.total()}, of which {tally['failed']} failed their operation; "
        f"{len(trial.checkpoints) + len(trial.disks)} checkpoints verified",
    )
