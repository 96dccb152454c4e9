"""Sandboxes go wherever there is room, and take their memory along."""

import signal

import pytest
from harness import MEMORY_MIB, Sandbox, refused, wait_until, witness

from .conftest import replicated

pytestmark = pytest.mark.host_only


def test_a_python_process_keeps_its_variables_across_a_drain(cluster, sandbox):
    first = cluster.node_of(sandbox)
    sandbox.update(auto_resume=False)
    early = sandbox.checkpoint()["id"]
    witness.step(sandbox, 2)
    sandbox.exec("getent", "ahostsv4", "first.example.com")

    assert "drained" in cluster.cli("node", "drain", first.name).stdout
    moved = sandbox.wait_for(state="running", node=cluster.other_than(first).name)
    assert moved["generation"] == 1 and "drained" in moved["reason"]
    assert witness.verified_steps(sandbox) == (1, 2)
    assert not first.vms()
    sandbox.exec("getent", "ahostsv4", "second.example.com")
    hosts = [
        decision["host"] for decision in sandbox.api.get(f"{sandbox.path}/network/log")["items"]
    ]
    assert (hosts[0], hosts[-1]) == ("first.example.com", "second.example.com")
    assert cluster.node_of(sandbox.api.create()) is not first

    sandbox.rollback(early)
    assert witness.verified_steps(sandbox) == (1,)


@pytest.mark.extra
def test_the_history_moves_with_a_sandbox_and_is_undone_on_another_node(cluster, sandbox):
    first = cluster.node_of(sandbox)
    sandbox.update(undo=True)
    for number in 2, 3:
        witness.step(sandbox, number)
    before = sandbox.steps()
    cluster.cli("node", "drain", first.name)
    sandbox.wait_for(state="running", node=cluster.other_than(first).name)
    assert sandbox.steps() == before
    witness.step(sandbox, 4)
    last = before[-1]["n"]
    assert sandbox.undo(steps=2)["undone"] == [last, last + 1]
    assert witness.verified_steps(sandbox) == (1, 2)


@pytest.mark.extra
def test_sigterm_drains_a_node_and_a_paused_sandbox_resumes_on_another(cluster, api, sandbox):
    first = cluster.node_of(sandbox)
    [paused] = sandbox.fork()
    assert cluster.node_of(paused) is first
    witness.step(paused, 3)
    paused.pause()

    assert first.stop(signal.SIGTERM) == 0
    assert not first.vmm_processes()
    sandbox.wait_for(state="running", node=cluster.other_than(first).name, generation=1)
    assert paused.info()["state"] == "paused"
    assert (witness.verified_steps(sandbox), witness.verified_steps(paused)) == ((1,), (1, 3))


@pytest.mark.extra
def test_a_sandbox_with_nowhere_to_go_runs_on_until_there_is_room(cluster, api, sandbox):
    first = cluster.node_of(sandbox)
    other = cluster.other_than(first)
    family = [sandbox, *sandbox.fork(count=2)]
    other.stop(signal.SIGQUIT)
    other.start("--memory-capacity-mib", str(MEMORY_MIB))

    def running_on(node):
        places = [(info["node"], info["state"]) for info in map(Sandbox.info, family)]
        return places.count((node.name, "running"))

    try:
        cluster.admin.request("PUT", f"/v1/nodes/{first.name}/drain")
        wait_until(lambda: running_on(other) == 1, "one has moved")
        with refused("no_capacity"):
            api.create()
        assert [witness.verified_steps(member) for member in family] == [(1,)] * 3
        assert (running_on(first), cluster.states()[first.name]) == (2, "draining")
    finally:
        other.stop(signal.SIGQUIT)
    other.start()
    wait_until(lambda: running_on(other) == 3, "all have moved")
    assert [witness.verified_steps(member) for member in family] == [(1,)] * 3


@pytest.mark.extra
def test_forks_spread_and_a_resume_goes_where_there_is_room(cluster, api, sandbox):
    for node in cluster.nodes:
        node.stop(signal.SIGQUIT)
        node.start("--memory-capacity-mib", str(2 * MEMORY_MIB))
    try:
        with refused("no_capacity"):
            sandbox.fork(count=4)
        forks = sandbox.fork(count=3)
        assert [witness.verified_steps(fork) for fork in forks] == [(1,)] * 3

        first = cluster.node_of(sandbox)
        sandbox.pause()
        assert cluster.node_of(api.create()) is first
        next(fork for fork in forks if cluster.node_of(fork) is not first).delete()
        assert sandbox.resume()["node"] != first.name
        assert witness.verified_steps(sandbox) == (1,)
    finally:
        for node in cluster.nodes:
            node.stop(signal.SIGQUIT)


@pytest.mark.extra
def test_a_node_keeps_a_bounded_cache_and_fetches_again_what_it_dropped(cluster, sandbox):
    node, checkpoints = cluster.node_of(sandbox), []
    for number in range(2, 9):
        witness.step(sandbox, number)
        checkpoints.append(replicated(sandbox)["id"])
    sandbox.pause()
    cluster.wait_until_replicated()

    node.stop(signal.SIGQUIT)
    node.start("--cache-mib", "0")
    try:
        wait_until(lambda: not list(node.store.glob("layers/cp*")), "the cache is empty")
        sandbox.rollback(checkpoints[1])
        assert cluster.node_of(sandbox) is node
        assert witness.verified_steps(sandbox) == (1, 2, 3)
    finally:
        node.stop(signal.SIGQUIT)


@pytest.mark.extra
def test_chains_in_the_object_store_stay_short_and_hold_nothing_in_the_clear(cluster, sandbox):
    sandbox.sh("printf %s-%s-%s-%s not in the clear >marker")
    made = []
    for number in range(2, 10):
        witness.step(sandbox, number)
        made.append(replicated(sandbox)["id"])
    node = cluster.node_of(sandbox)
    assert any(b"WRNLAYR2" in file.read_bytes() for file in node.store.glob("layers/cp*"))
    for file in cluster.objects.folder.glob("*.dat"):
        assert b"WRNLAYR2" not in file.read_bytes()

    for checkpoint in made[:-1]:
        sandbox.api.delete(f"/v1/checkpoints/{checkpoint}")
    wait_until(lambda: not list(node.store.glob(f"layers/{made[1]}.*")), "the node has merged them")
    replicated(sandbox)
    left = f"SELECT name FROM objects WHERE checkpoint_id = '{made[1]}'"
    wait_until(lambda: not cluster.column(left), "the dead layers have left the object store")

    cluster.admin.request("PUT", f"/v1/nodes/{node.name}/drain")
    sandbox.wait_for(state="running", node=cluster.other_than(node).name)
    assert witness.verified_steps(sandbox) == tuple(range(1, 10))


def test_either_replica_serves_what_the_other_began(cluster, api):
    one, other = (cluster.through(control, api) for control in cluster.controls)
    once = {"json": {"memory_mib": MEMORY_MIB}, "headers": {"Idempotency-Key": "once"}}
    begun = one.request("POST", "/v1/sandboxes", **once).json()
    assert other.request("POST", "/v1/sandboxes", **once).json()["id"] == begun["id"]
    id = other.finish(begun)["id"]

    command = Sandbox(one, id).start("echo", "hello")
    command.attach["url"] = command.attach["url"].replace(cluster.url, other.url)
    assert command.output().stdout == b"hello\n"

    one.request("PUT", "/v1/templates/uploads/context", content=b"12345")
    assert other.get("/v1/templates/uploads/context")["bytes"] == 5
    build = one.post("/v1/templates", name="app", dockerfile="FROM base\nRUN sleep 600")
    log = f"/v1/templates/builds/{build['id']}/log"
    wait_until(lambda: "sleep 600" in str(other.get(log)["items"]), "the other shows the log")
    other.post(f"/v1/templates/builds/{build['id']}/cancel")
    with refused("cancelled"):
        other.finish(build)
