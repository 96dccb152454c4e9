"""Who may be part of a cluster, and what keeps a data directory from the wrong one."""

from contextlib import closing

import pytest
from harness import Server, wait_until
from harness.cluster import HUB, Part
from harness.services import PgBouncer

pytestmark = pytest.mark.host_only


@pytest.fixture
def stranger(cluster):
    """Another node, on the second one's machine."""
    part = Part(cluster, "node", 3)
    part.ip, part.namespace = cluster.nodes[1].ip, cluster.nodes[1].namespace
    part.log = part.home / "server.log"
    yield part
    part.destroy()


def refusal(part, **variables):
    done = part.cli("serve", env=part.environment(**variables), check=False)
    assert done.returncode == 1
    return done.stderr


def test_a_node_with_another_token_does_not_join(cluster, stranger):
    stranger.launch("--join-token", "x" * 32)
    wait_until(lambda: "check the join token" in stranger.log_tail(), "it says why")
    assert stranger.name not in cluster.states()


def test_a_node_is_not_given_the_database(cluster, stranger):
    assert "only for `--role control`" in refusal(stranger, WARREN_DATABASE_URL="postgres://x")
    for node in cluster.nodes:
        files = [it for it in node.data_dir.iterdir() if it.suffix in (".key", ".pem", ".json")]
        assert not any(cluster.cluster_key in file.read_text() for file in files)


def test_a_replica_with_another_cluster_key_does_not_start(cluster, stranger):
    stranger.role = "control"
    assert "not the one that this database" in refusal(stranger, WARREN_CLUSTER_KEY="x" * 32)


def test_the_cluster_key_is_changed_while_the_cluster_serves(cluster, api):
    old, new, replica = cluster.cluster_key, "n" * 32, cluster.controls[0]
    sandbox = api.create()
    replica.stop()
    replica.start("--cluster-key", new, "--previous-cluster-key", old)
    cluster.cluster_key = new
    for replica in cluster.controls:
        replica.stop()
        assert "not the one that this database" in refusal(replica, WARREN_CLUSTER_KEY=old)
        replica.start()
    assert sandbox.run("echo", "served") == "served"


def test_a_data_directory_serves_only_its_own_role_and_cluster(cluster, stranger):
    stranger.data_dir.mkdir()
    (stranger.data_dir / "format").write_text("1\n")
    (stranger.data_dir / "warren.db").touch()
    assert "warren import" in refusal(stranger)

    (stranger.data_dir / "warren.db").unlink()
    (stranger.data_dir / "cluster.pem").write_text("another's")
    assert "another cluster" in refusal(stranger)
    alone = stranger.cli("serve", env=Server.environment(stranger), check=False)
    assert "is a node's" in alone.stderr


def test_a_node_that_control_cannot_reach_is_told_so_and_does_not_join(cluster, stranger):
    stranger.give_kernel()
    stranger.launch("--advertise", f"{stranger.ip}:1")
    wait_until(lambda: "give --advertise" in stranger.log_tail(), "it says why")
    assert stranger.name not in cluster.states()


@pytest.mark.parametrize(
    "name, value", [("AWS_ENDPOINT", "127.0.0.1:1"), ("AWS_ALLOW_HTTP", "false")]
)
def test_a_replica_names_a_wrong_setting_of_the_object_store(stranger, name, value):
    stranger.role = "control"
    assert name in refusal(stranger, **{name: value})


def test_a_replica_works_through_pgbouncer_unless_that_shares_sessions(cluster, stranger):
    with cluster.hub.entered():
        pooler = PgBouncer(cluster.home / "pgbouncer")
    with closing(pooler):
        pooler.start()
        stranger.role, url = "control", f"postgres://warren@{HUB}:{pooler.port}"
        assert "pool_mode to session" in refusal(stranger, WARREN_DATABASE_URL=f"{url}/transaction")

        stranger.launch("--database-url", f"{url}/session")
        api = "http://{}:{}".format(*stranger.api_address)
        environment = cluster.environment(WARREN_URL=api, NO_PROXY="*")

        def create_project():
            return stranger.cli("project", "create", "pooled", env=environment, check=False)

        wait_until(lambda: create_project().returncode == 0, "the replica takes a write")
        stranger.stop()
    assert "pooled" in cluster.column("SELECT name FROM projects")
