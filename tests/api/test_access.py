"""Keys, projects, quotas and capacity."""

import json
import re

import pytest
from harness import MEMORY_MIB, Sandbox, refused, wait_until

from .replies import anonymous, database_bytes, once, problem


@pytest.mark.parametrize("authorization", [None, "Bearer", "Bearer e2b_00", "Basic YTpi"])
def test_a_request_without_a_valid_key_is_challenged(server, authorization):
    headers = {"Authorization": authorization} if authorization else {}
    for route in ["/v1/sandboxes", "/metrics"]:
        response = anonymous(server.url + route, headers=headers)
        problem(response, 401, "unauthenticated")
        assert response.headers["www-authenticate"].startswith("Bearer")


def test_health_and_the_openapi_document_need_no_key(server):
    assert anonymous(f"{server.url}/healthz").json()["vmm"] in ("qemu", "firecracker")
    assert "/v1/sandboxes" in anonymous(f"{server.url}/openapi.json").json()["paths"]


@pytest.mark.one_machine("it reads the server's own files")
def test_a_key_is_shown_once_stored_hashed_and_dead_once_deleted(server, api):
    created = once(api, "/v1/keys", "make-a-key", name="ci").json()
    assert re.fullmatch("e2b_[0-9a-f]{40}", created["key"])
    holder = server.client(created["key"])
    listed = holder.items("/v1/keys")
    assert created["id"] in [key["id"] for key in listed]
    assert created["key"] not in json.dumps(listed)

    # The reply is remembered for its idempotency key, yet cannot be read from the database.
    assert once(api, "/v1/keys", "make-a-key", name="ci").json() == created
    stored = database_bytes(server)
    assert created["id"].encode() in stored and created["key"].encode() not in stored
    assert created["key"] not in server.log.read_text()

    api.delete(f"/v1/keys/{created['id']}")
    with refused("unauthenticated"):
        holder.get("/v1/keys")


def test_a_key_expires_and_makes_none_that_outlasts_it(server, api):
    hourly = api.post("/v1/keys", expires_in_s=3600)
    assert server.client(hourly["key"]).post("/v1/keys")["expires_at"] == hourly["expires_at"]

    brief = server.client(api.post("/v1/keys", expires_in_s=1)["key"])
    wait_until(lambda: brief.http.get("/v1/keys").status_code == 401, "the key expires")
    assert "expired" in problem(brief.http.get("/v1/keys"), 401, "unauthenticated")


def test_a_key_for_one_sandbox_opens_only_that(server, shared):
    other = shared.api.create()
    limited = server.client(shared.api.post("/v1/keys", sandbox="shared")["key"])
    own = Sandbox(limited, shared.id)
    assert own.run("echo", "mine") == "mine"
    assert [sandbox.id for sandbox in limited.sandboxes()] == [shared.id]
    with refused("sandbox_not_found"):
        Sandbox(limited, other.id).exec("true")
    for widening in [
        limited.create,
        own.fork,
        lambda: own.update(timeout_s=0),
        lambda: limited.post("/v1/keys"),
        lambda: limited.get("/v1/usage"),
    ]:
        with refused("forbidden"):
            widening()
    other.delete()


def test_only_an_admin_manages_projects_and_sees_the_host(api):
    for attempt in [
        lambda: api.post("/v1/projects", name="mine"),
        lambda: api.patch(f"/v1/projects/{api.project}", quotas={}),
        lambda: api.post("/v1/keys", admin=True),
        lambda: api.get("/v1/nodes"),
        lambda: api.get("/metrics"),
    ]:
        with refused("forbidden"):
            attempt()


def test_a_project_sees_nothing_of_another(api, shared):
    owner = shared.api
    operation = owner.post(f"{shared.path}/checkpoints", memory=False)
    checkpoint = owner.finish(operation)["id"]
    key = owner.post("/v1/keys")["id"]

    for method, route, body in [
        ("GET", shared.path, None),
        ("GET", "/v1/sandboxes/shared", None),
        ("DELETE", shared.path, None),
        ("POST", f"{shared.path}/exec", {"cmd": ["true"]}),
        ("GET", f"{shared.path}/files?path=/etc/hostname", None),
        ("GET", f"/v1/operations/{operation['id']}", None),
        ("GET", f"/v1/checkpoints/{checkpoint}", None),
        ("DELETE", f"/v1/checkpoints/{checkpoint}", None),
        ("POST", "/v1/sandboxes", {"checkpoint": checkpoint}),
        ("GET", f"/v1/projects/{owner.project}", None),
        ("POST", "/v1/keys", {"project": owner.project}),
        ("POST", "/v1/keys", {"sandbox": shared.id}),
        ("DELETE", f"/v1/keys/{key}", None),
    ]:
        response = api.http.request(method, route, json=body)
        assert response.status_code == 404, (method, route, response.text)
        assert "warren-generation" not in response.headers
    assert api.items("/v1/sandboxes") == api.items("/v1/checkpoints") == []
    assert [project["id"] for project in api.items("/v1/projects")] == [api.project]
    assert {key["project_id"] for key in api.items("/v1/keys")} == {api.project}


def test_quotas_refuse_new_sandboxes_and_a_paused_one_holds_no_memory(server, api, sandbox):
    def set_quotas(**quotas):
        server.admin.patch(f"/v1/projects/{api.project}", quotas=quotas)

    set_quotas(sandboxes=1)
    for growth in [api.create, sandbox.fork]:
        with refused("quota_exceeded") as refusal:
            growth()
        assert "1 sandboxes" in refusal.value.detail and not refusal.value.retryable

    set_quotas(memory_mib=MEMORY_MIB)
    with refused("quota_exceeded") as refusal:
        api.create()
    assert "memory" in refusal.value.detail
    sandbox.pause()
    second = api.create()
    with refused("quota_exceeded"):
        sandbox.resume()
    second.delete()
    assert sandbox.resume()["state"] == "running"


@pytest.mark.one_machine("it counts on there being one node")
def test_a_full_host_says_when_to_try_again(server, api, shared):
    server.kill()
    server.start("--memory-capacity-mib", str(MEMORY_MIB))
    response = api.http.post("/v1/sandboxes", json={"memory_mib": MEMORY_MIB})
    problem(response, 503, "no_capacity")
    assert response.json()["retryable"] and int(response.headers["retry-after"]) > 0
    assert api.sandboxes() == []
