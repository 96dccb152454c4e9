"""A host that is short of memory pauses sandboxes, and queues those that will wait."""

import pytest
from harness import MEMORY_MIB, MIB, Refused, Sandbox, host, refused, wait_until

ALLOWED_MIB = 1280
HEAP_MIB = 320
# It touches its heap once the file `go` is there, and checks it for each line that it is sent.
HOG = f"""
import os, time
os.mkfifo("ask"); os.mkfifo("answer")
print("ready", flush=True)
while not os.path.exists("go"):
    time.sleep(0.2)
page = os.urandom(64) * 64
heap = page * ({HEAP_MIB} * 256)
while open("ask").read():
    with open("answer", "w") as answer:
        print(heap.count(page) // 256, file=answer)
"""


def insist(request):
    """A request that a pause cuts short, or that finds no room, says that it may be sent again."""

    def attempt():
        try:
            return [request()]
        except Refused as refusal:
            print(refusal)
            assert refusal.retryable, refusal

    return wait_until(attempt, "the request is served", seconds=90)[0]


@pytest.mark.extra
@pytest.mark.timeout(1800)
def test_guests_that_touch_twice_the_memory_lose_no_process(new_server, record_property):
    server = new_server()
    host.mount_new_xfs(server.data_dir, 16384 * MIB)
    with host.container(server.home.name, ALLOWED_MIB * MIB) as (server.wrapper, oom_kills):
        api = server.restore().start().new_project()
        options = {"auto_resume": False, "paused_retention_s": 1, "checkpoint_interval_s": 0}
        hogs = []
        for _ in range(2 * ALLOWED_MIB // HEAP_MIB):
            hogs.append(insist(lambda: api.create(**options)))
            hogs[-1].start("python3", "-ISc", HOG).wait_for_output(b"ready")
        for hog in hogs:
            insist(lambda hog=hog: hog.write("go", b""))

        def preempted():
            return [it for it in api.items("/v1/sandboxes") if it["state"] == "paused"]

        for paused in wait_until(preempted, "a sandbox is paused"):
            assert "short of memory" in paused["reason"] and paused["expires_at"] is None
        for hog in hogs:
            ask = "echo >ask; cat answer"
            assert insist(lambda hog=hog, ask=ask: hog.sh(f"flock lock sh -c '{ask}'")) == str(
                HEAP_MIB
            )
        assert [hog.info()["generation"] for hog in hogs] == [1] * len(hogs)
        assert oom_kills() == 0
        record_property(f"Paused of {len(hogs)}, to fit in {ALLOWED_MIB} MiB", len(preempted()))
        api.delete_everything()
        server.stop()


@pytest.mark.one_machine("it counts on there being one node")
def test_requests_that_will_wait_get_room_in_turn(server, api):
    server.stop()
    server.start("--memory-capacity-mib", str(MEMORY_MIB))
    other = server.new_project()
    paused = other.create()
    paused.pause()
    first = api.create()

    with refused("no_capacity") as refusal:
        api.create(queue_s=1)
    assert "queue_s" in refusal.value.detail
    e2b = api.http.post(
        "/sandboxes", headers={"X-API-Key": api.key}, json={"templateID": "base", "memoryMB": 512}
    )
    assert e2b.status_code == 429 and int(e2b.headers["Retry-After"]) > 0
    assert "maximum number of concurrent" in e2b.json()["message"]

    ours = [api.post("/v1/sandboxes", memory_mib=MEMORY_MIB, queue_s=600) for _ in range(2)]
    theirs = other.post(f"{paused.path}/resume", queue_s=600)
    first.delete()
    for client, operation in (api, ours[0]), (other, theirs), (api, ours[1]):
        Sandbox(client, client.finish(operation)["id"]).delete(purge=True)
