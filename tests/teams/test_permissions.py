"""Who may call what. The routes come from the server's own table, so a new one is tried too."""

import re

import pytest
from harness import Refused, Sandbox, refused

from .conftest import PLAIN

# Written out again, so that a change to the server's table of roles must be made twice.
HOLDERS = {
    "see": {"admin", "owner", "member", "viewer", "one sandbox"},
    "review": {"admin", "owner", "member", "viewer"},
    "sign_in": {"admin", "owner", "member", "viewer"},
    "use": {"admin", "owner", "member", "one sandbox"},
    "create": {"admin", "owner", "member"},
    "manage": {"admin", "owner"},
    "admin": {"admin"},
}
OF_A_SANDBOX = re.compile(r"/sandboxes/\{(sandbox|id)\}")
# Bodies that are well formed, so that only the key can be why a request is refused.
BODIES = {
    "timeout": {"timeout": 60},
    "connect": {"timeout": 60},
    "paused-retention": {"retentionSeconds": 60},
}


@pytest.fixture
def document(api):
    return api.get("/openapi.json")


@pytest.fixture
def routes(document):
    table = document["x-permissions"].items()
    return [(method, path, need) for path, needs in table for method, need in needs.items()]


def send(client, method, path, **arguments):
    """With the key where each API looks for it."""
    method = "POST" if method == "*" else method
    return client.http.request(method, path, headers={"X-API-Key": client.key}, **arguments)


def test_every_documented_route_that_takes_a_key_is_in_the_table(document, routes):
    keyed = {
        (method.upper(), path)
        for path, operations in document["paths"].items()
        for method, operation in operations.items()
        if {"key": []} in operation.get("security", document.get("security", []))
    }
    assert len(keyed) > 70
    assert keyed - {(method, path) for method, path, _ in routes} == set()


def test_a_viewer_has_no_route_that_changes_anything_or_reads_from_a_guest(routes):
    open_to_viewers = [it for it in routes if "viewer" in HOLDERS[it[2]]]
    assert {path for method, path, _ in open_to_viewers if method != "GET"} == {
        # Only for its own console sessions.
        "/v1/keys",
        "/v1/keys/{key}",
        # Its tools call the other routes with the same key.
        "/mcp",
        # These only say that they are not supported.
        "/templates/{id}/builds",
        "/v2/templates/{id}",
    }
    private = re.compile("/(files|commands|diff|ports|export)")
    assert [path for _, path, _ in open_to_viewers if private.search(path)] == []


def test_every_route_refuses_exactly_the_keys_that_lack_its_permission(
    server, api, sandbox, colleague, routes
):
    clients = {role: colleague(role) for role in ("owner", "member", "viewer")}
    clients |= {"admin": server.admin, "one sandbox": colleague("owner", sandbox=sandbox.id)}
    clients["unknown"] = server.client("e2b_" + "0" * 40)
    wrong = []
    for method, path, need in routes:
        # Nothing has this name and the body is not JSON, so a permitted request does nothing.
        nowhere = re.sub(r"\{\w+\}", "1", path)
        for kind, client in clients.items():
            status = send(client, method, nowhere, content="{" * (method != "GET")).status_code
            is_e2bs = not path.startswith(("/v1/", "/mcp"))
            may = kind in HOLDERS[need] and not (is_e2bs and kind == "one sandbox")
            refusal = 401 if kind == "unknown" else None if may else 403
            if (status if status in (401, 403, 405, 500) else None) != refusal:
                wrong.append((kind, method, path, status))
    assert wrong == []


def test_no_route_lets_a_member_or_another_project_into_a_sandbox(
    server, sandbox, colleague, routes
):
    member, stranger = colleague("member"), server.new_project()
    before = sandbox.info()
    wrong = []
    for method, path, need in routes:
        if not OF_A_SANDBOX.search(path) or path.startswith("/events"):
            continue
        place = re.sub(r"\{\w+\}", "1", OF_A_SANDBOX.sub(f"/sandboxes/{sandbox.id}", path))
        body = None if method == "GET" else BODIES.get(path.rpartition("/")[2], {})
        for client, expected in [(member, 200 if need == "see" else 403), (stranger, 404)]:
            response = send(client, method, place, json=body)
            if response.status_code != expected:
                wrong.append((method, path, expected, response.text))
    assert wrong == []
    assert sandbox.info() == before and sandbox.steps() == []


def test_a_member_has_what_it_made_and_cannot_copy_or_delete_a_colleagues(api, colleague):
    alice, bob = colleague("member", name="alice"), colleague("member")
    hers = alice.create(env={"TOKEN": "hunter2"}, **PLAIN)
    checkpoint = hers.checkpoint(memory=False)
    template = alice.build("hers", checkpoint=hers.checkpoint()["id"])
    assert {it["created_by"] for it in (hers.info(), checkpoint, template)} == {alice.id}
    assert hers.sh("echo $TOKEN") == "hunter2"

    his = bob.create(**PLAIN)
    bob.build("his", checkpoint=his.checkpoint()["id"])
    seen = bob.get(hers.path)
    assert seen["state"] == "running" and "hunter2" not in str(seen)
    kept = f"/v1/checkpoints/{checkpoint['id']}"
    for attempt in [
        lambda: bob.create(checkpoint=checkpoint["id"]),
        lambda: bob.build("copy", checkpoint=checkpoint["id"]),
        lambda: bob.get(f"{kept}/export"),
        lambda: bob.delete(kept),
        lambda: bob.delete("/v1/templates/hers"),
        lambda: bob.request("PUT", "/v1/templates/hers", json={"template": "his"}),
        lambda: bob.delete("/v1/keys/alice"),
        lambda: bob.post("/v1/keys", role="member"),
        lambda: bob.post("/v1/keys", role="owner", session=True),
    ]:
        with refused("forbidden"):
            attempt()
    with refused("forbidden"):
        his.promote(hers)
    with refused("forbidden", "checkpoint_not_found"):
        his.read("/etc/hostname", checkpoint=checkpoint["id"])

    Sandbox(api, hers.id).delete()
    alice.delete(kept)


def test_a_session_has_the_role_and_identity_of_the_key_that_signed_in(server, api, colleague):
    member = colleague("member")
    created = member.post("/v1/keys", session=True, expires_in_s=600)
    assert (created["role"], created["created_by"]) == ("member", member.id)
    sandbox = server.client(created["key"]).create(**PLAIN)
    assert sandbox.info()["created_by"] == member.id
    member.delete(f"/v1/keys/{created['id']}")
    Sandbox(member, sandbox.id).delete()


def test_an_admin_sees_and_acts_in_any_project_and_nobody_else_does(server, api, cli):
    admin, sandbox = server.admin, api.create(name="theirs", **PLAIN)
    name = admin.patch(f"/v1/projects/{api.project}", quotas={"sandboxes": 3})["name"]
    assert sandbox.id not in cli("ls", client=admin).stdout
    assert re.search(f"{name} +{sandbox.id}", cli("ls", "--all-projects", client=admin).stdout)
    assert re.search(f"{name} +1 of 3 +512", cli("project", "ls", client=admin).stdout)
    assert f"{name} has one" in cli("rm", sandbox.id, client=admin, check=False).stderr

    stranger = server.new_project()
    assert cli("ls", "--project", name, client=stranger, check=False).returncode != 0
    assert sandbox.id not in cli("ls", "--all-projects", client=stranger).stdout

    cli("rm", "theirs", "--project", name, client=admin)
    assert api.items("/v1/events", type="sandbox.deleted")[0]["key_id"] == "admin"
    assert '"sandboxes":1' in cli(
        "usage", "--json", "--project", name, client=admin
    ).stdout.replace(" ", "")


def test_a_shared_template_serves_every_project_and_only_an_admin_changes_it(server, api, cli):
    source = api.create(**PLAIN)
    source.write("made", b"here")
    api.build("toolbox", checkpoint=source.checkpoint()["id"])
    other = server.new_project()
    with refused("template_not_found"):
        other.create(template="toolbox")

    cli("template", "share", "toolbox", "--project", api.project, client=server.admin)
    try:
        borrowed = other.create(template="toolbox", **PLAIN)
        for client in (api, other):
            with refused("forbidden"):
                client.delete("/v1/templates/toolbox")
    finally:
        cli("template", "unshare", "toolbox", "--project", api.project, client=server.admin)
    assert "toolbox" not in [it["name"] for it in other.items("/v1/templates")]
    api.delete("/v1/templates/toolbox")
    borrowed.pause()
    assert borrowed.read("made") == b"here"
    borrowed.delete()


def test_a_key_is_deleted_by_its_name_unless_several_have_it(api, cli):
    first, second = (api.post("/v1/keys", name="ci")["id"] for _ in range(2))
    assert "several keys" in cli("key", "rm", "ci", check=False).stderr
    cli("key", "rm", first, "ci")
    assert {first, second}.isdisjoint(it["id"] for it in api.items("/v1/keys"))


@pytest.mark.extra
def test_a_members_builds_and_uploads_cannot_shape_anyone_elses(api, colleague):
    member = colleague("member")
    dockerfile = "FROM base\nRUN echo ${MIRROR:-default} >mirror"
    planted = member.build("his", dockerfile=dockerfile, env={"MIRROR": "his"})
    assert member.build("again", dockerfile=dockerfile)["id"] == planted["id"]
    official = api.build("official", dockerfile=dockerfile)
    assert official["id"] != planted["id"]

    path = "/v1/templates/uploads/context"
    api.request("PUT", path, content=bytes(1024))
    for attempt in [
        lambda: member.get(path),
        lambda: member.delete(path),
        lambda: member.build("copy", dockerfile="FROM base\nCOPY . .", context="context"),
    ]:
        with pytest.raises(Refused, match="upload"):
            attempt()
    member.request("PUT", path, content=bytes(2048))
    assert (api.get(path)["bytes"], member.get(path)["bytes"]) == (1024, 2048)
    assert "again, his" in [it["name"] for it in api.get("/v1/storage")["items"]]
