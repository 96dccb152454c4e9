"""The OpenAPI document tells the truth about a real server."""

import subprocess
import sys

import pytest
from harness import Sandbox, wait_until

schemathesis = pytest.importorskip("schemathesis")
pytestmark = pytest.mark.host_only

CHECKS = [
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_headers_conformance",
    "response_schema_conformance",
    "unsupported_method",
]
# These may pause or delete the sandbox, so they are fuzzed after those that need it.
DISRUPTIVE = "^(update|pause|resume|delete)_(sandbox|checkpoint)$"
# It would invent images and webhooks, and the server would look for them on the internet.
# An export only takes long.
UNFUZZED = "^(build_template|create_webhook|export_checkpoint)$"
# These have no reply to check.
WEBSOCKETS = {"GET /v1/sandboxes/{sandbox}/ports/{port}/tunnel"}
NEEDS_CLUSTER = {"PUT /v1/nodes/{node}/drain"}
# Their templates take minutes to build.
NEEDS_TEMPLATE = {"POST /v1/sandboxes/{sandbox}/code", "GET /v1/sandboxes/{sandbox}/screen"}


@pytest.fixture
def api(new_server):
    """An admin of a server of its own, since the fuzzer makes a mess of keys and projects."""
    server = new_server().restore().start("--allow-internal", "127.0.0.1/32")
    project = server.admin.post("/v1/projects", name="fuzzed")["id"]
    return server.client(server.admin.post("/v1/keys", project=project, admin=True)["key"])


@pytest.fixture
def sandbox(api):
    """Of the default size, which the server has booted already."""
    return Sandbox(api, api.operate("POST", "/v1/sandboxes")["id"])


def test_every_route_succeeds_as_documented(api, sandbox):
    schema = schemathesis.openapi.from_dict(api.get("/openapi.json"))
    unseen = {result.ok().label for result in schema.get_all_operations()}
    checks = schemathesis.checks.CHECKS.get_by_names(CHECKS)

    def validate(response):
        response.read()
        response.request.read()
        operation = schema.find_operation_by_path(response.request.method, response.url.path)
        parts = zip(operation.path.split("/"), response.url.path.split("/"), strict=True)
        variables = {name.strip("{}"): value for name, value in parts if name != value}
        operation.Case(path_parameters=variables).validate_response(response, checks=checks)
        unseen.discard(operation.label)

    api.http.event_hooks["response"].append(validate)

    sandbox.run("true")
    command = sandbox.start("cat", pty={"cols": 80, "rows": 24})
    command.send(b"hello\n")
    api.post(f"{command.path}/resize", cols=100, rows=30)
    command.signal("KILL")
    sandbox.command(command.id).output()
    command.info()
    api.get(f"{command.path}/output")
    api.request("OPTIONS", command.attach["url"])

    files = f"{sandbox.path}/files"
    api.post(f"{files}/mkdir", path="folder")
    sandbox.write("file", b"content")
    api.post(f"{files}/move", **{"from": "file", "to": "folder/file"})
    sandbox.read("folder/file")
    api.request("GET", f"{files}?path=folder/file", headers={"Range": "bytes=1-2"})
    sandbox.stat("folder/file")
    sandbox.names_in("folder")
    archive = api.request("GET", f"{files}/archive?path=folder").content
    api.request("PUT", f"{files}/archive?path=copy", content=archive)

    checkpoint = api.finish(api.post(f"{sandbox.path}/checkpoints"))["id"]
    sandbox.remove("copy", recursive=True)
    api.get(f"{sandbox.path}/diff", path="/home", **{"from": checkpoint})
    sandbox.patch(path="/home", step=sandbox.steps()[-1]["n"])
    sandbox.step(1)
    sandbox.undo()
    sandbox.rollback(checkpoint, keep_current=False)
    exported = api.request("GET", f"/v1/checkpoints/{checkpoint}/export?memory=false").content
    api.request("POST", "/v1/checkpoints/import", content=exported)
    sandbox.update(name="renamed")
    [fork] = sandbox.fork(checkpoint=checkpoint)
    sandbox.promote(fork)
    fork.delete()
    api.operate("POST", "/v1/sandboxes")
    sandbox.pause()
    sandbox.resume()
    for part in ["", "/commands", "/checkpoints", "/metrics"]:
        api.get(sandbox.path + part)

    api.post("/v1/volumes", name="data")
    files = "/v1/volumes/data/files"
    api.request("PUT", f"{files}?path=one", content=b"1")
    api.post(f"{files}/mkdir", path="folder")
    api.post(f"{files}/move", **{"from": "one", "to": "two"})
    packed = api.request("GET", f"{files}/archive?path=/").content
    api.request("PUT", f"{files}/archive?path=folder", content=packed)
    for route in ["?path=two", "/stat?path=two", "/list?path=/"]:
        api.request("GET", files + route)
    api.delete(files, path="two")
    api.get("/v1/volumes")
    api.get("/v1/volumes/data")
    api.delete("/v1/volumes/data")

    api.request("PUT", "/v1/secrets/token", json={"value": "hush"})
    api.request("PUT", f"{sandbox.path}/network", json={"ask": ["example.com"]})
    sandbox.start("curl", "https://example.com/")
    [held] = wait_until(lambda: api.items("/v1/approvals"), "the request is held")
    api.post(f"/v1/approvals/{held['id']}", decision="deny")
    api.post(f"{sandbox.path}/ports", port=8000)
    for part in ["/network", "/network/log", "/ports"]:
        api.get(sandbox.path + part)
    api.patch("/v1/secrets/token", hosts=["example.com"])
    api.get("/v1/secrets")
    api.delete("/v1/secrets/token")
    api.delete(f"{sandbox.path}/ports/8000")

    api.request("PUT", "/v1/templates/uploads/context", content=b"")
    build = api.post("/v1/templates", name="app", dockerfile="FROM base\nENV A=b")
    api.finish(build)
    api.post(f"/v1/templates/builds/{build['id']}/cancel")
    api.request("PUT", "/v1/templates/app:v1", json={"template": "app"})
    api.patch("/v1/templates/app", shared=True)
    for part in ["uploads/context", f"builds/{build['id']}/log"]:
        api.get(f"/v1/templates/{part}")
    for part in ["uploads/context", "builds/cache", "app"]:
        api.delete(f"/v1/templates/{part}")

    api.post("/v1/projects", name="spare")
    api.patch("/v1/projects/spare", quotas={"sandboxes": 1})
    key = api.post("/v1/keys", expires_in_s=60)["id"]
    webhook = api.post("/v1/webhooks", url=api.url, types=["node.lost"])["id"]
    for route in [
        *("/v1/sandboxes", "/v1/checkpoints", f"/v1/checkpoints/{checkpoint}", "/v1/keys"),
        *("/v1/projects", "/v1/projects/spare", "/v1/templates", "/v1/templates/base"),
        *("/v1/usage", "/v1/nodes", "/metrics", "/healthz", "/openapi.json"),
        *("/v1/usage/periods", "/v1/storage", "/v1/storage/prunable", "/v1/events", "/v1/webhooks"),
    ]:
        api.request("GET", route)
    for route in [f"/v1/keys/{key}", "/v1/projects/spare", f"/v1/checkpoints/{checkpoint}"]:
        api.delete(route)
    api.delete(f"/v1/webhooks/{webhook}")
    api.delete(f"/v1/nodes/{api.items('/v1/nodes')[0]['name']}/drain")
    assert unseen == WEBSOCKETS | NEEDS_TEMPLATE | NEEDS_CLUSTER


@pytest.mark.extra
def test_schemathesis_finds_no_server_error_or_mismatch(api, sandbox, tmp_path):
    operation = api.post(f"{sandbox.path}/checkpoints")
    checkpoint = api.finish(operation)["id"]
    terminal = sandbox.start("cat", pty={"cols": 80, "rows": 24})
    ended = sandbox.start("echo", "hello")
    # With no quota left, nothing that the fuzzer asks for can start another VM or fill the store.
    api.patch("/v1/projects/fuzzed", quotas={"sandboxes": 1, "memory_mib": 1024, "storage_mib": 0})

    config = tmp_path / "schemathesis.toml"
    config.write_text(f"""
        [parameters]
        "path.sandbox" = "{sandbox.id}"
        "path.command" = "{terminal.id}"
        "path.step" = 1
        "path.checkpoint" = "{checkpoint}"
        "path.operation" = "{operation["id"]}"
        "path.project" = "{api.post("/v1/projects", name="spare")["id"]}"
        "path.key" = "{api.post("/v1/keys")["id"]}"

        # A stream ends only with its command.
        [[operations]]
        include-operation-id = "attach"
        parameters = {{ "path.command" = "{ended.id}", "query.token" = "{ended.attach["token"]}" }}

        [[operations]]
        include-operation-id = "read_output"
        parameters = {{ "path.command" = "{ended.id}" }}

        [[operations]]
        include-operation-id = "read_file"
        parameters = {{ "query.path" = "/etc/passwd" }}

        [[operations]]
        include-operation-id = ["stat_file", "list_files", "read_archive", "diff_sandbox"]
        parameters = {{ "query.path" = "/etc/skel" }}
    """)

    def fuzz(*selection):
        command = [sys.executable, "-m", "schemathesis.cli", "--config-file", config, "run"]
        command += [f"{api.url}/openapi.json", "--header", f"Authorization: Bearer {api.key}"]
        command += ["--checks", ",".join(CHECKS), "--phases", "coverage,fuzzing", "--no-color"]
        command += ["--seed", "1", "--max-examples", "10", "--generation-database", "none"]
        done = subprocess.run([*command, *selection], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    fuzz("--exclude-operation-id-regex", f"{DISRUPTIVE}|{UNFUZZED}")
    assert len(api.items(f"{sandbox.path}/commands")) > 2, "the fuzzer never ran a command"
    fuzz("--include-operation-id-regex", DISRUPTIVE)
    assert not sandbox.exists(), "the fuzzer never reached the delete"
