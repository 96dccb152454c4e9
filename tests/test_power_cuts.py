"""Cuts an emulated host's power under uploads, checkpoints, pauses and forks.

`scripts/test --power-cuts` runs this once after each boot of the host. Each run checks what the
last was promised, does more work, and has the host killed at a random moment, which drops all that
was not synced. Promises are written to a disk of their own, as soon as they are made.

The last cut is the control. One sync is taken away before it, and something must then be missing.
"""

import hashlib
import itertools
import json
import os
import random
import threading
import time
from pathlib import Path

import pytest
from harness import Sandbox, Server, wait_until

CUTS = int(os.environ.get("WARREN_TEST_CUTS", "0"))
HOST = os.environ.get("WARREN_TEST_HOST")
HOME = Path("/var/tmp/power-cuts")
JOURNAL = "/dev/vdd"
JOURNAL_BYTES = 4 << 20
STATUS_PORT = Path("/dev/ttyS2")
OPERATIONS = ("checkpoint", "fork", "paused")

pytestmark = [
    pytest.mark.skipif(not CUTS, reason="run it with `scripts/test --power-cuts`"),
    pytest.mark.timeout(1200),
]


class Journal:
    def __init__(self):
        self._file = os.open(JOURNAL, os.O_RDWR | os.O_DSYNC)
        self._lock = threading.Lock()
        # The cut may have torn the last line.
        lines = os.read(self._file, JOURNAL_BYTES).split(b"\0")[0].split(b"\n")[:-1]
        self.entries = [json.loads(line) for line in lines]
        self._end = sum(len(line) + 1 for line in lines)

    def add(self, kind, **entry):
        entry["kind"] = kind
        line = json.dumps(entry).encode() + b"\n"
        with self._lock:
            os.pwrite(self._file, line + b"\0", self._end)
            self._end += len(line)
            self.entries.append(entry)

    def all(self, kind):
        return [entry for entry in self.entries if entry["kind"] == kind]

    def since_last_boot(self, kind):
        start = max(n for n, entry in enumerate(self.entries) if entry["kind"] == "boot")
        return [entry for entry in self.entries[start:] if entry["kind"] == kind]


def content(name):
    chance = random.Random(name)
    return chance.randbytes(chance.randrange(1, 100_000))


def missing(sandbox, names):
    listed = sandbox.exec("sh", "-c", "md5sum uploads/*")["stdout"].splitlines()
    sums = {name: sum for sum, name in map(str.split, listed)}
    return [name for name in names if sums.get(name) != hashlib.md5(content(name)).hexdigest()]


def check(server, api, journal, worker, sleeper):
    """Returns the uploads that are missing from the sandbox that took them."""
    unfinished = "SELECT id FROM operations WHERE state IN ('pending', 'running')"
    assert server.column(unfinished) == []
    uploads = [entry["name"] for entry in journal.all("upload")]
    lost = missing(worker, uploads)

    for entry in journal.since_last_boot("checkpoint"):
        names = uploads[: entry["uploads"]]
        created = api.create(checkpoint=entry["id"])
        assert not missing(created, names), f"from checkpoint {entry['id']}"
        created.delete(purge=True)
    for entry in journal.since_last_boot("fork"):
        assert not missing(Sandbox(api, entry["id"]), uploads[: entry["uploads"]]), "from a fork"
    last = [entry for entry in journal.entries if entry["kind"] in ("paused", "waking")][-1]
    if last["kind"] == "paused":
        assert sleeper.info()["state"] == "paused"
        journal.add("waking")
        assert sleeper.read("/dev/shm/mark").decode() == last["mark"], "from a pause's memory"

    # An operation may have taken effect without being acknowledged. What it made must work too.
    for sandbox in api.sandboxes():
        sandbox.run("true")
        if sandbox.id not in (worker.id, sleeper.id):
            sandbox.delete(purge=True)
    for checkpoint in worker.checkpoints():
        api.delete(f"/v1/checkpoints/{checkpoint['id']}")
    vms = server.store / "vms"
    wait_until(lambda: len({*os.listdir(vms)} - {*server.spares()}) == 2, "no other VM is left")
    return lost


def work(journal, chance, worker, sleeper, *, is_control):
    """Does not return: the power is cut."""
    # A slow host would seldom finish a fork before a random cut, so each boot waits for one kind.
    failures, first = [], OPERATIONS[len(journal.all("boot")) % len(OPERATIONS)]

    def upload():
        for number in itertools.count(len(journal.entries) * 1000):
            name = f"uploads/{HOST}-{number}"
            worker.write(name, content(name))
            journal.add("upload", name=name)

    def operate():
        for kind in itertools.chain([first], iter(lambda: chance.choice(OPERATIONS), None)):
            time.sleep(chance.uniform(0, 1))
            uploads, mark = len(journal.all("upload")), str(chance.random())
            match kind:
                case "checkpoint":
                    journal.add("checkpoint", id=worker.checkpoint()["id"], uploads=uploads)
                case "fork" if not journal.since_last_boot("fork"):
                    journal.add("fork", id=worker.fork()[0].id, uploads=uploads)
                case "paused":
                    journal.add("waking")
                    sleeper.write("/dev/shm/mark", mark)
                    sleeper.pause()
                    journal.add("paused", mark=mark)

    def start(task):
        def guarded():
            try:
                task()
            except BaseException as failure:
                failures.append(failure)

        threading.Thread(target=guarded, daemon=True).start()

    if is_control:
        # The guest then sends no flush, so the VMM never syncs the disk's file.
        worker.run("mount", "-o", "remount,nobarrier", "/", user="root")
    else:
        start(operate)
    start(upload)
    wait_until(lambda: failures or journal.since_last_boot("upload"), "an upload is acknowledged")
    if not is_control:
        wait_until(lambda: failures or journal.since_last_boot(first), f"{first} is acknowledged")
    time.sleep(3 if is_control else chance.uniform(0, 6))
    assert not failures
    STATUS_PORT.write_text("cut\n")
    time.sleep(60)
    pytest.fail("the power was not cut")


def skip_the_trial(server):
    """Firecracker's trial is repeated after each boot, and would take most of the time."""
    trial = server.data_dir / "guest/trial.json"
    boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    trial.write_text(json.dumps(json.loads(trial.read_text()) | {"boot_id": boot_id}))
    os.sync()


def test_nothing_that_was_acknowledged_is_lost(capsys, record_property):
    journal = Journal()
    cuts = len(journal.all("boot"))
    HOME.mkdir(exist_ok=True)
    server = Server(HOME)
    if not cuts:
        api = server.restore().start().admin
        ids = [api.create(idle_timeout_s=0).id for _ in range(2)]
        journal.add("sandboxes", ids=ids)
        journal.add("waking")
        os.sync()
    else:
        skip_the_trial(server)
        # The harness knows its server by pid, which a new boot is likely to give out again.
        (server.data_dir / "server.json").unlink(missing_ok=True)
        api = server.start().admin
    worker, sleeper = (Sandbox(api, id) for id in journal.all("sandboxes")[0]["ids"])

    lost = check(server, api, journal, worker, sleeper) if cuts else []
    with capsys.disabled():
        print(f"\nafter {cuts} cuts: {len(journal.all('upload'))} uploads, {len(lost)} missing")
    if cuts <= CUTS:
        assert not lost
        journal.add("boot")
        work(journal, random.Random(f"{HOST} {cuts}"), worker, sleeper, is_control=cuts == CUTS)

    assert lost, "the control lost nothing, so this test could not see a missing sync"
    api.delete_everything()
    server.assert_no_leaks()
    counts = {kind: len(journal.all(kind)) for kind in ("upload", *OPERATIONS)}
    record_property(f"Acknowledged over {CUTS} cuts", f"{counts}; the control lost {len(lost)}")
