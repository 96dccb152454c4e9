"""Each change leaves one event, which says who or what made it."""

import json
import subprocess

import pytest
from harness import refused, wait_until

from .conftest import PLAIN


def story(api, **query):
    return [
        (it["type"], it["key_id"], it["data"].get("cause", "request"))
        for it in api.items("/v1/events", **query)
    ]


def test_a_sandboxs_life_is_told_in_order_and_can_be_read_after_it(api, colleague):
    alice, owner = colleague("member"), colleague("owner")
    sandbox = alice.create(name="job", env={"TOKEN": "hunter2"}, **PLAIN)
    checkpoint = sandbox.checkpoint()["id"]
    sandbox.update(env={"TOKEN": "hunter3"})
    rule = {"host": "api.example.com", "header": "X-Token", "value": "hunter4"}
    policy = {"allow": ["api.example.com"], "inject": [rule]}
    alice.request("PUT", f"{sandbox.path}/network", json=policy)
    assert "hunter4" not in str(colleague("viewer").get(f"{sandbox.path}/network"))
    sandbox.rollback(checkpoint, keep_current=False)
    owner.operate("DELETE", sandbox.path, params={"purge": True})

    events = api.items("/v1/events", sandbox="job")
    assert [(it["type"], it["key_id"]) for it in events] == [
        ("sandbox.created", alice.id),
        ("sandbox.started", alice.id),
        ("checkpoint.created", alice.id),
        ("sandbox.updated", alice.id),
        ("policy.updated", alice.id),
        ("sandbox.rolled_back", alice.id),
        ("sandbox.deleted", owner.id),
    ]
    assert {(it["project_id"], it["sandbox_id"]) for it in events} == {(api.project, sandbox.id)}
    [purged] = wait_until(
        lambda: api.items("/v1/events", type="checkpoint.deleted"), "it is purged"
    )
    assert purged["data"] == {"checkpoint_id": checkpoint, "cause": "purge"}
    assert "hunter" not in json.dumps(api.items("/v1/events"))
    assert api.items("/v1/events", sandbox=sandbox.id, limit=3) == events


@pytest.mark.one_machine("only the leader logs and counts events")
def test_what_a_timer_does_has_its_cause_in_an_event_the_log_and_the_metrics(server, colleague):
    key = colleague("member")
    sandbox = key.create(idle_timeout_s=1, **PLAIN)
    sandbox.wait_for(state="paused")
    sandbox.update(idle_timeout_s=0)
    sandbox.run("true")
    sandbox.update(timeout_s=1, on_timeout="delete")
    wait_until(lambda: not sandbox.exists(), "it has timed out")

    automatic = [
        ("sandbox.paused", None, "idle"),
        ("sandbox.resumed", key.id, "auto_resume"),
        ("sandbox.deleted", None, "timeout"),
    ]
    assert story(key, type="sandbox.paused,sandbox.resumed,sandbox.deleted") == automatic

    def is_logged(kind, cause):
        lines = server.log_tail(500).splitlines()
        return any(all(word in line for word in (sandbox.id, kind, cause)) for line in lines)

    for kind, _, cause in automatic:
        wait_until(lambda: is_logged(kind, cause), f"{kind} is logged")  # noqa: B023
        counted = f'warren_events_total{{type="{kind}",cause="{cause}"}}'
        assert counted in server.admin.request("GET", "/metrics").text


def test_keys_secrets_and_projects_have_events_that_only_their_project_and_admins_read(
    server, api, colleague
):
    owner = colleague("owner")
    start = api.items("/v1/events")[-1]["id"]
    for value in ("hunter2", "hunter3"):
        owner.request("PUT", "/v1/secrets/token", json={"value": value})
    owner.delete("/v1/secrets/token")
    made = owner.post("/v1/keys", name="brief", role="viewer")
    owner.delete("/v1/keys/brief")
    server.admin.patch(f"/v1/projects/{api.project}", quotas={"sandboxes": 1})

    by_owner = ["secret.created", "secret.updated", "secret.deleted", "key.created", "key.deleted"]
    expected = [(kind, owner.id) for kind in by_owner]
    expected.append(("project.updated", "admin"))
    events = api.get("/v1/events", cursor=start)["items"]
    assert [(it["type"], it["key_id"]) for it in events] == expected
    assert "hunter" not in json.dumps(events) and made["key"] not in json.dumps(events)
    of_all = server.admin.get("/v1/events", cursor=start)["items"]
    assert [it for it in of_all if it["project_id"] == api.project] == events
    other = server.new_project()
    assert {it["project_id"] for it in other.items("/v1/events")} == {other.project}

    for bad in [{"type": "key.made"}, {"cursor": "nonsense"}]:
        with refused("invalid_request"):
            api.get("/v1/events", **bad)


def test_a_stream_and_the_command_line_go_on_with_new_events(server, api):
    start = api.items("/v1/events")[-1]["id"]
    environment = server.environment(WARREN_URL=server.url, WARREN_API_KEY=api.key)
    following = server.command_line("events", "--follow", "--last", "1", "--json")
    headers = {"Accept": "text/event-stream", "Last-Event-ID": start}
    with subprocess.Popen(following, env=environment, stdout=subprocess.PIPE) as program:
        try:
            assert json.loads(program.stdout.readline())["id"] == start
            with api.stream("/v1/events", headers=headers) as response:
                key = api.post("/v1/keys")["id"]
                data = next(it for it in response.iter_lines() if it.startswith("data:"))
            event = json.loads(data.removeprefix("data:"))
            assert (event["type"], event["data"]["id"]) == ("key.created", key)
            assert json.loads(program.stdout.readline()) == event
        finally:
            program.kill()
