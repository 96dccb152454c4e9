"""The `docker` template, with a registry and sites of the test's own."""

import json

import httpx
import pytest
from conftest import shared
from harness import Sandbox, patience, wait_until
from sdks.conftest import SdkServer
from templates.images import Layout
from templates.images.registry import PASSWORD, USERNAME, registry

from .postgres_image import add_postgres

pytestmark = [pytest.mark.host_only, pytest.mark.long, pytest.mark.timeout(patience(3600))]

REGISTRY = "registry.example.com:5000"
IMAGE = f"{REGISTRY}/test/postgres:latest"
SITE = "https://site.example.com/"
COMPOSE = f"""
services:
  db:
    image: {IMAGE}
    healthcheck:
      test: pg_isready -h localhost
      interval: 5s
      start_period: 10m
  web:
    build: .
    environment: {{PGHOST: db}}
    ports: ["8080:8080"]
    depends_on:
      db: {{condition: service_healthy}}
"""
DOCKERFILE = f"""FROM {IMAGE}
RUN curl --fail --silent --show-error --output /srv/index.html {SITE}
COPY --chmod=755 rows /srv/cgi-bin/
CMD ["httpd", "-f", "-p", "8080", "-h", "/srv"]
"""
ROWS = """#!/bin/sh
printf 'Content-Type: text/plain\\n\\n'
psql -Atc 'SELECT name FROM pets ORDER BY name' 2>&1
"""


@pytest.fixture(scope="module")
def server(internet):
    yield from shared(SdkServer(internet, "docker"))


@pytest.fixture(scope="module", autouse=True)
def images(internet, tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    layout = Layout(folder / "layout")
    add_postgres(layout)
    with registry(folder / "registry") as plain:
        for tag in ("busybox", "postgres"):
            plain.push(layout, tag)
    with registry(folder / "registry", among=internet):
        with registry(folder / "registry", among=internet, authenticated=True, port=5001):
            yield


def create(api, **policy):
    request = {"template": "docker", "network": policy}
    return Sandbox(api, api.operate("POST", "/v1/sandboxes", json=request)["id"])


def sql(sandbox, statement):
    return sandbox.run("docker", "exec", "app-db-1", "psql", "-h", "localhost", "-Atc", statement)


def page(sandbox, path):
    port = sandbox.api.post(f"{sandbox.path}/ports", port=8080)
    headers = {"Warren-Port-Token": port["token"]}
    return httpx.get(port["url"].rstrip("/") + path, headers=headers, timeout=patience()).text


def starts(sandbox):
    """What any restart would change."""
    facts = "{{.State.StartedAt}} {{.State.Pid}} {{.RestartCount}}"
    containers = sandbox.run("docker", "inspect", "--format", facts, "app-db-1", "app-web-1")
    return containers, sql(sandbox, "SELECT pg_postmaster_start_time()")


def test_a_seeded_stack_is_forked_and_rolled_back_with_no_restart(api, guide):
    shell = guide("docs/docker.md", "warren create")
    for name, text in {"compose.yaml": COMPOSE, "Dockerfile": DOCKERFILE, "rows": ROWS}.items():
        shell.write(f"app/{name}", text)
    shell.replacements["registry.example.com"] = f"{REGISTRY} --allow site.example.com"
    shell.seconds = 900
    shell.through("warren port")
    (stack,) = api.sandboxes()
    assert page(stack, "/") == "served"
    sql(stack, "CREATE TABLE pets (name text); INSERT INTO pets VALUES ('seeded')")
    before = starts(stack)

    # One connection between containers, and one from the sandbox into a container.
    address = stack.run("docker", "exec", "app-db-1", "hostname", "-i")
    sessions = [
        stack.start("docker", "exec", "-i", "app-web-1", "psql", "-At", open_stdin=True),
        stack.start("bash", "-c", f"exec 3<>/dev/tcp/{address}/5432; cat <&3; echo ended"),
    ]
    sessions[0].send(b"SELECT 'first';\n")
    sessions[0].wait_for_output(b"first")

    shell.finish()
    copies = [it for it in api.sandboxes() if it.id != stack.id]
    assert len(copies) == 3
    for session in sessions:
        assert copies[0].command(session.id).info()["exit"] is None
    inherited = copies[0].command(sessions[0].id)
    inherited.send(b"SELECT 'sec' || 'ond';\n")
    assert b"connection" not in inherited.wait_for_output(b"second")

    for number, copy in enumerate(copies):
        sql(copy, f"INSERT INTO pets VALUES ('pet-{number}')")
    for number, copy in enumerate(copies):
        assert page(copy, "/cgi-bin/rows").split() == [f"pet-{number}", "seeded"]
    assert page(stack, "/cgi-bin/rows").split() == ["seeded"]

    copy = copies[1]
    saved = copy.checkpoint()["id"]
    sql(copy, "DROP TABLE pets")
    assert "does not exist" in page(copy, "/cgi-bin/rows")
    copy.rollback(saved)
    assert page(copy, "/cgi-bin/rows").split() == ["pet-1", "seeded"]
    assert [starts(it) for it in copies] == [before] * 3

    # Nothing of the gateway's authority is in the image that was built.
    certificate = stack.read("/usr/local/share/ca-certificates/warren.crt").split(b"\n")[1].decode()
    search = f"docker save app-web | grep -c -a -F -e '{certificate}' -e /dev/.warren || true"
    assert stack.sh(search) == "0"


def test_containers_are_held_to_the_policy_and_trust_the_gateway(api, internet):
    sandbox = create(api)
    assert sandbox.exec("docker", "pull", IMAGE)["exit_code"] == 1
    path = f"{sandbox.path}/network"
    api.request("PUT", path, json={"allow": [REGISTRY, "site.example.com"]})
    sandbox.run("docker", "run", "--detach", "--name", "box", IMAGE, "sleep", "inf")

    curl = ("curl", "--silent", "--show-error")
    assert sandbox.run("docker", "run", "--rm", IMAGE, *curl, SITE) == "served"
    assert sandbox.run("docker", "exec", "box", *curl, SITE) == "served"
    refused = sandbox.exec("docker", "exec", "box", *curl, "https://other.example.com/")
    assert "Could not resolve" in refused["stderr"]
    # The control: a bundle of the user's own is kept, and this one lacks the gateway.
    own = ("--env", "CURL_CA_BUNDLE=/dev/null")
    assert sandbox.exec("docker", "exec", *own, "box", *curl, SITE)["exit_code"] == 77

    # Outside the workload's cgroup, a container would escape its freezing and its memory limit.
    pid = sandbox.run("docker", "inspect", "--format", "{{.State.Pid}}", "box")
    assert sandbox.run("cat", f"/proc/{pid}/cgroup").startswith("0::/workload/docker/")

    waiting = "(echo GET / HTTP/1.1; sleep inf) | (nc site.example.com 80; echo ended)"
    sandbox.start("docker", "exec", "box", "sh", "-c", waiting)
    sockets = ("docker", "exec", "box", "netstat", "-tn")
    wait_until(lambda: "ESTABLISHED" in sandbox.run(*sockets), "the container has connected")
    (copy,) = sandbox.fork()
    assert "ESTABLISHED" not in copy.run(*sockets)


def test_the_gateway_logs_in_to_a_private_registry(api):
    private = "registry.example.com:5001"
    api.request("PUT", "/v1/secrets/registry", json={"value": PASSWORD})
    login = {"host": private, "basic": {"user": USERNAME, "secret": "registry"}}
    sandbox = create(api, allow=[private])
    pull = ("docker", "pull", f"{private}/test/busybox")
    assert "no basic auth credentials" in sandbox.exec(*pull)["stderr"]
    api.request("PUT", f"{sandbox.path}/network", json={"allow": [private], "inject": [login]})
    sandbox.run(*pull)


def test_a_template_holds_images_and_docker_comes_back_after_a_boot(api):
    busybox = f"{REGISTRY}/test/busybox"
    dockerfile = f"FROM docker\nRUN warren-docker && docker pull {busybox}\n"
    api.build("stack", dockerfile=dockerfile, start={}, network={"allow": [REGISTRY]})
    sandbox = api.create(template="stack")
    sandbox.run("docker", "run", "--detach", "--restart", "always", busybox, "sleep", "inf")

    sandbox.pause(memory=False)
    sandbox.resume()
    sandbox.run("warren-docker")
    (listed,) = sandbox.run("docker", "ps", "--format", "json").splitlines()
    assert json.loads(listed)["State"] == "running"
