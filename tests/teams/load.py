"""Changes things from several threads while the server is killed, and then audits the events.

A request that a kill cut off may or may not have been committed. So the events are compared with
what is there afterwards, and not with what was acknowledged.
"""

import itertools
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import pytest
from harness import Refused, wait_until

BROKEN = (httpx.TransportError, Refused)
STATE_AFTER = {"started": "running", "resumed": "running", "paused": "paused"}


def persist(attempt):
    def once():
        with suppress(*BROKEN):
            return [attempt()]

    return wait_until(once, "the server answers")[0]


class Load:
    def __init__(self, api):
        self.api = api
        self.is_over = threading.Event()
        self.sandbox = api.create(checkpoint_interval_s=0, undo=False)
        self.states = ["running"]
        self.read = []

    def rounds(self):
        return itertools.takewhile(lambda _: not self.is_over.wait(0.02), range(5000))

    def change_secrets(self):
        for n in self.rounds():
            with suppress(*BROKEN):
                self.api.request("PUT", f"/v1/secrets/s{n % 3}", json={"value": "v"})

    def change_keys(self):
        for n in self.rounds():
            with suppress(*BROKEN):
                key = self.api.post("/v1/keys")["id"]
                if n % 20:
                    self.api.delete(f"/v1/keys/{key}")

    def change_sandbox(self):
        for n in self.rounds():
            is_paused = self.states[-1] == "paused"
            verb = "resume" if is_paused else "checkpoints" if n % 3 == 0 else "pause"
            # The key makes it safe to ask until the operation is known, and so can be waited for.
            self.finish(f"{self.sandbox.path}/{verb}", {"Idempotency-Key": f"change-{n}"})
            state = wait_until(self.settled_state, "the sandbox has settled")
            if state != self.states[-1]:
                self.states.append(state)

    def finish(self, path, headers):
        def has_ended():
            try:
                reply = self.api.request("POST", path, headers=headers | {"Prefer": "wait=5"})
                return reply.json()["state"] in ("succeeded", "failed")
            except BROKEN as error:
                return getattr(error, "code", "") == "idempotency_key_reused"

        wait_until(has_ended, "the operation has ended")

    def settled_state(self):
        state = persist(self.sandbox.info)["state"]
        return state in ("running", "paused") and state

    def read_on(self):
        query = {"cursor": self.read[-1]["id"]} if self.read else {}
        page = self.api.request("GET", "/v1/events", params=query, headers={"Prefer": "wait=1"})
        self.read += page.json()["items"]
        return page.json()["items"]

    def follow(self):
        for _ in self.rounds():
            persist(self.read_on)

    def audit(self):
        """Returns the events."""

        def unchanging():
            # The server may still be thinning checkpoints.
            events = self.api.items("/v1/events", limit=1000)
            checkpoints = self.sandbox.checkpoints()
            return events == self.api.items("/v1/events", limit=1000) and (events, checkpoints)

        def count(field, *kinds):
            return Counter(it["data"][field] for it in events if it["type"] in kinds)

        events, checkpoints = wait_until(unchanging, "nothing changes")
        versions = {it["name"]: it["version"] for it in self.api.items("/v1/secrets")}
        assert count("name", "secret.created", "secret.updated") == versions
        assert count("name", "secret.created") == Counter(list(versions))

        made, deleted = count("id", "key.created"), count("id", "key.deleted")
        assert set(made.values()) == set(deleted.values()) == {1} and deleted <= made
        assert set(made - deleted) == {it["id"] for it in self.api.items("/v1/keys")}

        saved = count("checkpoint_id", "checkpoint.created")
        assert set(saved.values()) <= {1}
        kept = saved - count("checkpoint_id", "checkpoint.deleted")
        assert set(kept) == {it["id"] for it in checkpoints}

        verbs = [it["type"].removeprefix("sandbox.") for it in events]
        assert [STATE_AFTER[verb] for verb in verbs if verb in STATE_AFTER] == self.states
        return events


def run(api, receiver, kill_and_start, seed, kills):
    """`kill_and_start` is given the source of random choices."""
    library = pytest.importorskip("standardwebhooks")
    verifier = library.Webhook(api.post("/v1/webhooks", url=receiver.url)["secret"])
    chance, load = random.Random(seed), Load(api)
    with ThreadPoolExecutor() as pool:
        work = [load.change_secrets, load.change_keys, load.change_sandbox, load.follow]
        running = [pool.submit(it) for it in work]
        try:
            for _ in range(kills):
                time.sleep(chance.uniform(0.5, 2.5))
                kill_and_start(chance)
            wait_until(lambda: len(load.states) > 2, "the sandbox has paused and resumed")
        finally:
            load.is_over.set()
        for thread in running:
            thread.result()

    events = load.audit()
    while load.read_on():
        pass
    assert load.read[: len(events)] == events

    last = events[-1]["id"]
    wait_until(lambda: any(it.json()["id"] == last for it in receiver.accepted), "all have come")
    delivered = {
        it.headers["webhook-id"]: verifier.verify(it.body, it.headers) for it in receiver.accepted
    }
    since = events[[it["type"] for it in events].index("webhook.created") :]
    assert list(delivered.values())[: len(since)] == since
