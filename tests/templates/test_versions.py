"""Start commands, templates from checkpoints, and the names that point to versions."""

from urllib.parse import urlsplit

import pytest
from harness import refused

SERVER = "date +%N >>starts; exec python3 -m http.server --bind 127.0.0.1 8000"


def fetch(sandbox, path):
    """From outside, through the sandbox's port."""
    port = sandbox.api.post(f"{sandbox.path}/ports", port=8000)
    headers = {"Host": urlsplit(port["url"]).netloc, "Warren-Port-Token": port["token"]}
    return sandbox.api.request("GET", path, headers=headers).text


@pytest.mark.smoke
@pytest.mark.extra
def test_a_sandbox_answers_on_its_port_without_its_start_command_running_again(api):
    start = {"command": {"shell": SERVER}, "ready": {"shell": "curl -fs localhost:8000"}}
    api.build("web", dockerfile="FROM base", start=start)
    first, second = (fetch(api.create(template="web"), "/starts") for _ in range(2))
    assert first == second and len(first.split()) == 1


@pytest.mark.extra
def test_a_start_command_that_is_never_ready_fails_the_build(api):
    start = {"command": {"exec": ["sleep", "1000"]}, "ready": {"shell": "echo not-yet; false"}}
    with refused("build_failed") as refusal:
        api.build("web", dockerfile="FROM base", start=start | {"ready_timeout_s": 3})
    assert "readiness check" in refusal.value.detail and "not-yet" in refusal.value.detail
    assert api.http.get("/v1/templates/web").status_code == 404


@pytest.mark.extra
def test_a_template_of_a_checkpoint_outlives_it_and_its_own_descendants_outlive_the_template(api):
    origin = api.create()
    origin.start("sh", "-c", SERVER)
    origin.sh("until curl -fs localhost:8000; do sleep 0.2; done")
    started = origin.read("starts").decode()
    api.operate(
        "POST", "/v1/templates", json={"name": "live", "checkpoint": origin.checkpoint()["id"]}
    )
    origin.delete(purge=True)

    sandbox = api.create(template="live")
    checkpoint = sandbox.checkpoint()["id"]
    sandbox.pause()
    api.delete("/v1/templates/live")
    with refused("template_not_found"):
        api.create(template="live")
    assert fetch(sandbox, "/starts") == started
    assert fetch(api.create(checkpoint=checkpoint), "/starts") == started


def test_a_tag_keeps_its_version_when_the_name_moves_on(warren, api):
    first = api.build("app", dockerfile="FROM base\nENV VERSION=1")["id"]
    warren("template", "tag", "app", "app:stable")
    second = api.build("app:latest", dockerfile="FROM base\nENV VERSION=2")["id"]

    listed = {item["name"]: item["id"] for item in warren.json("template", "ls")["items"]}
    assert first != second and (listed["app"], listed["app:stable"]) == (second, first)
    warren("template", "rm", first)
    assert [item["name"] for item in api.items("/v1/templates")] == ["app", "base"]


def test_a_project_sees_nothing_of_anothers_templates_builds_or_uploads(server, api):
    api.request("PUT", "/v1/templates/uploads/context", content=b"private")
    build = api.post("/v1/templates", name="app", dockerfile="FROM base")
    version = api.finish(build)["id"]

    stranger = server.new_project()
    for path in ["app", version, "uploads/context", f"builds/{build['id']}/log"]:
        assert api.http.get(f"/v1/templates/{path}").status_code == 200
        assert stranger.http.get(f"/v1/templates/{path}").status_code == 404
    with refused("template_not_found"):
        stranger.create(template=version)


def test_base_cannot_be_replaced_or_deleted(api):
    with refused("name_taken"):
        api.build("base", dockerfile="FROM base")
    with refused("in_use"):
        api.delete("/v1/templates/base")


def test_a_projects_own_docker_hides_the_built_in_one_and_starts_no_build(server, api, sandbox):
    ours = server.environment(WARREN_URL=api.url, WARREN_API_KEY=api.key)
    assert "hide" in server.cli("create", "--template=docker:latest", env=ours, check=False).stderr
    with refused("template_not_found"):
        api.create(template="docker:latest")
    sandbox.write("mine", b"")
    api.build("docker", checkpoint=sandbox.checkpoint()["id"])
    for name in ("docker", "docker:latest"):
        assert "mine" in api.create(template=name).names_in(".")
    api.delete("/v1/templates/docker")
