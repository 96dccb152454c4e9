"""The HTTP API itself: keys, projects, quotas, lists, idempotency, bad input, listeners."""

import http.client
import json
import os
import re
import resource
import socket
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from urllib.parse import urlsplit

import httpx
import pytest
from harness import MEMORY_MIB, MIB, Sandbox, patience, refused, wait_until

KIB = 1 << 10


@pytest.fixture(scope="module")
def shared(server):
    """One sandbox, in a project of its own, for the tests that leave it running."""
    api = server.new_project()
    yield api.create(name="shared")
    api.delete_everything()


def problem(response, status, code):
    """Checks that the reply is this problem document, and returns its detail."""
    assert response.headers["content-type"] == "application/problem+json", response.text
    document = response.json()
    assert (response.status_code, document["status"], document["code"]) == (status, status, code)
    assert document["title"] and isinstance(document["retryable"], bool)
    return document["detail"]


def anonymous(url, method="GET", **arguments):
    return httpx.request(method, url, trust_env=False, timeout=patience(), **arguments)


def plain_client(server):
    """Unlike httpx, it sends what it is told to, and reads nothing until it has sent it all."""
    return closing(http.client.HTTPConnection(server.address, timeout=patience()))


def authorized(api, **headers):
    return {"Authorization": f"Bearer {api.key}", **headers}


def once(api, route, key, headers=None, **body):
    return api.http.post(route, json=body, headers={"Idempotency-Key": key, **(headers or {})})


def database_bytes(server):
    return b"".join(file.read_bytes() for file in server.data_dir.glob("warren.db*"))


# Keys and projects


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


# Quotas and capacity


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


def test_a_full_host_says_when_to_try_again(server, api, shared):
    server.kill()
    server.start("--memory-capacity-mib", str(MEMORY_MIB))
    response = api.http.post("/v1/sandboxes", json={"memory_mib": MEMORY_MIB})
    problem(response, 503, "no_capacity")
    assert response.json()["retryable"] and int(response.headers["retry-after"]) > 0
    assert api.sandboxes() == []


# Operations and lists


def test_an_operation_is_accepted_at_once_and_can_be_waited_for(api):
    response = api.http.post("/v1/sandboxes", json={"memory_mib": MEMORY_MIB})
    assert response.status_code == 202
    location = response.headers["location"]
    assert location == f"/v1/operations/{response.json()['id']}"
    ended = api.http.get(location, headers={"Prefer": "wait=600"})
    assert (ended.status_code, ended.json()["state"]) == (200, "succeeded")

    path = f"/v1/sandboxes/{ended.json()['result']['id']}"
    deleted = api.http.delete(path, headers={"Prefer": "wait=600"})
    assert (deleted.status_code, deleted.json()["state"]) == (200, "succeeded")


def test_sandboxes_are_paged_newest_first_and_filtered(api):
    labels = [{"team": "a", "x&y": "é ="}, {"team": "a"}, {"team": "b"}]
    first, second, third = (api.create(metadata=metadata).id for metadata in labels)
    Sandbox(api, second).pause(memory=False)

    def found(**query):
        return [sandbox.id for sandbox in api.sandboxes(**query)]

    page = api.get("/v1/sandboxes", limit=2)
    assert [item["id"] for item in page["items"]] == [third, second]
    rest = api.get("/v1/sandboxes", limit=2, cursor=page["next_cursor"])
    assert ([item["id"] for item in rest["items"]], rest["next_cursor"]) == ([first], None)
    assert found(state="paused") == [second]
    assert found(limit=1, **{"metadata.team": "a"}) == [second, first]
    assert found(**{"metadata.team": "a", "metadata.x&y": "é ="}) == [first]
    assert found(state="paused", **{"metadata.team": "b"}) == []


def test_commands_are_paged_oldest_first(shared):
    ids = [shared.exec("true")["id"] for _ in range(3)]
    listed = [command["id"] for command in shared.api.items(f"{shared.path}/commands", limit=2)]
    assert listed[-3:] == ids and len(set(listed)) == len(listed)


def test_replies_carry_the_generation_and_a_request_can_demand_one(api, sandbox):
    def touch(generation):
        headers = {"Warren-Generation": generation}
        return api.http.put(f"{sandbox.path}/files?path=touched", headers=headers)

    checkpoint = sandbox.checkpoint()["id"]
    assert touch("1").headers["warren-generation"] == "1"
    rolled_back = api.http.post(
        f"{sandbox.path}/rollback", json={"checkpoint": checkpoint}, headers={"Prefer": "wait=600"}
    )
    assert rolled_back.headers["warren-generation"] == "2"

    stale = touch("1")
    problem(stale, 409, "generation_mismatch")
    untouched = api.http.get(f"{sandbox.path}/files?path=touched")
    problem(untouched, 404, "file_not_found")
    assert stale.headers["warren-generation"] == untouched.headers["warren-generation"] == "2"
    assert touch("2").status_code == 200


# Idempotency


def test_a_repeated_create_gives_the_same_operation_as_it_is_now(api):
    def create(headers=None, **options):
        return once(api, "/v1/sandboxes", "create", headers, memory_mib=MEMORY_MIB, **options)

    first = create()
    waited = create({"Prefer": "wait=600"})
    assert (first.status_code, waited.status_code) == (202, 200)
    assert (waited.json()["id"], waited.json()["state"]) == (first.json()["id"], "succeeded")
    assert create().json() == waited.json()
    problem(create(name="another"), 422, "idempotency_key_reused")
    assert len(api.sandboxes()) == 1


def test_a_command_runs_once_though_its_client_hangs_up(server, shared):
    script = "echo ran >>runs; until [ -e go ]; do sleep 0.05; done; echo the-$((6*7))-output"
    route, body = f"{shared.path}/exec", json.dumps({"cmd": ["sh", "-c", script]})
    headers = authorized(shared.api, **{"Idempotency-Key": "hang-up"})

    def repeat():
        return shared.api.http.post(route, content=body, headers=headers)

    with plain_client(server) as client:
        client.request("POST", route, body, headers)
        wait_until(lambda: "runs" in shared.names_in("."), "the command runs")
    problem(repeat(), 409, "idempotency_key_busy")
    shared.write("go", b"")
    wait_until(lambda: repeat().status_code == 200, "the reply is remembered")
    assert repeat().json()["stdout"] == "the-42-output\n"
    assert repeat().headers["warren-generation"] == "1"
    assert shared.read("runs") == b"ran\n"
    assert b"the-42-output" not in database_bytes(server)


def test_requests_that_race_with_one_key_take_effect_once(api):
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda _: once(api, "/v1/keys", "race", name="raced"), range(8)))
    assert {201} <= {reply.status_code for reply in replies} <= {201, 409}
    assert [key["name"] for key in api.items("/v1/keys")].count("raced") == 1


def test_a_refusal_frees_its_idempotency_key_and_api_keys_do_not_share_them(server, api):
    problem(once(api, "/v1/keys", "retry", name="no spaces"), 400, "invalid_request")
    created = once(api, "/v1/keys", "retry", name="fine").json()
    again = once(server.client(created["key"]), "/v1/keys", "retry", name="fine").json()
    assert again["id"] != created["id"]


def test_a_reply_too_large_to_keep_is_not_made_twice(shared):
    cmd = ["sh", "-c", f"echo ran >>large; yes | head -c {MIB}"]
    assert len(once(shared.api, f"{shared.path}/exec", "large", cmd=cmd).json()["stdout"]) == MIB
    repeat = once(shared.api, f"{shared.path}/exec", "large", cmd=cmd)
    assert "too large" in problem(repeat, 422, "idempotency_key_reused")
    assert shared.read("large") == b"ran\n"


# Bad input


def entries(count, value=""):
    return {f"K{number}": value for number in range(count)}


BAD_BODIES = [
    ("", {"memory": 512}, "`memory`"),
    ("", {"vcpus": "two"}, "`vcpus`"),
    ("", {"vcpus": 33}, "`vcpus`"),
    ("", {"memory_mib": 255}, "`memory_mib`"),
    ("", {"disk_mib": 262_145}, "`disk_mib`"),
    ("", {"timeout_s": 315_360_001}, "`timeout_s`"),
    ("", {"on_timeout": "explode"}, "`on_timeout`"),
    ("", {"name": "n" * 64}, "limit is 63"),
    ("", {"name": "a/b"}, "`name`"),
    ("", {"env": {"A": 1}}, "`env.A`"),
    ("", {"env": {"A=B": ""}}, "A=B"),
    ("", {"env": {"A": "\0"}}, "NUL"),
    ("", {"env": {"BIG": "x" * 128 * KIB}}, "`env.BIG`"),
    ("", {"env": entries(4097)}, "limit is 4096"),
    ("", {"env": entries(6, "x" * 100 * KIB)}, f"limit is {512 * KIB}"),
    ("", {"metadata": entries(129)}, "limit is 128"),
    ("", {"metadata": {"k" * 257: ""}}, "limit is 256"),
    ("", {"metadata": {"k": "x" * 64 * KIB}}, f"limit is {64 * KIB}"),
    ("/shared/fork", {"count": 101}, "`count`"),
    ("/shared/exec", {}, "`cmd`"),
    ("/shared/exec", {"cmd": []}, "`cmd`"),
    ("/shared/exec", {"cmd": "ls -l"}, "`cmd`"),
    ("/shared/exec", {"cmd": ["echo", "x" * 128 * KIB]}, "`cmd[1]`"),
    ("/shared/exec", {"cmd": ["x" * 100 * KIB] * 8}, f"limit is {768 * KIB}"),
    ("/shared/exec", {"cmd": ["true"], "cwd": "d" * 4096}, "`cwd`"),
    ("/shared/exec", {"cmd": ["true"], "user": "u" * 129}, "`user`"),
    ("/shared/exec", {"cmd": ["true"], "timeout_s": 0}, "`timeout_s`"),
    ("/shared/commands", {"cmd": ["true"], "pty": {"cols": 1, "rows": 1, "x": 1}}, "`pty.x`"),
    ("/shared/files/move", {"from": "", "to": "b"}, "`from`"),
    ("/shared/pause", [], "JSON object"),
]


def test_a_bad_body_is_refused_by_the_name_of_its_fault(shared):
    for route, body, named in BAD_BODIES:
        response = shared.api.http.post(f"/v1/sandboxes{route}", json=body)
        assert named in problem(response, 400, "invalid_request"), route
    cut_short = shared.api.http.post(f"{shared.path}/exec", content='{"cmd": ["ls", ')
    assert "not valid JSON" in problem(cut_short, 400, "invalid_request")
    assert [sandbox.id for sandbox in shared.api.sandboxes()] == [shared.id]


def test_input_at_its_limits_is_taken(shared):
    longest = "x" * (128 * KIB - 1)
    script = 'echo ${#1} $(env | grep -c "^K") $(wc -c)'
    result = shared.run("sh", "-c", script, "sh", longest, env=entries(4096), stdin="y" * 7 * MIB)
    assert result == f"{len(longest)} 4096 {7 * MIB}"
    metadata = entries(128, "v" * 500)
    assert shared.update(metadata=metadata)["metadata"] == metadata


@pytest.mark.parametrize(
    ("method", "route", "headers", "named"),
    [
        ("GET", "?status=paused", {}, "`status`"),
        ("GET", "?state=asleep", {}, "`state`"),
        ("GET", "?limit=0", {}, "`limit`"),
        ("GET", "?limit=1001", {}, "`limit`"),
        ("GET", "?limit=1&limit=2", {}, "`limit`"),
        ("GET", "?cursor=nonsense", {}, "`cursor`"),
        ("GET", "/%ff", {}, "UTF-8"),
        ("GET", "/a%00b", {}, "NUL"),
        ("GET", "/shared?verbose=1", {}, "`verbose`"),
        ("DELETE", "/shared?purge=maybe", {}, "`purge`"),
        ("GET", "/shared/files", {}, "`path`"),
        ("GET", "/shared/files?path=%ff", {}, "UTF-8"),
        ("GET", f"/shared/files?path={'p' * 4096}", {}, "limit is 4095"),
        ("PUT", "/shared/files?path=a&mode=999", {}, "`mode`"),
        ("PUT", "/shared/files?path=a&checkpoint=old", {}, "`checkpoint`"),
        ("GET", "/shared/files?path=a", {"Range": "bytes=5-1"}, "Range"),
        ("GET", "/shared", {"Warren-Generation": "latest"}, "Warren-Generation"),
        ("POST", "/shared/pause", {"Prefer": "wait=long"}, "Prefer"),
        ("POST", "/shared/pause", {"Idempotency-Key": "k" * 256}, "Idempotency-Key"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_query_path_or_header_is_refused_by_name(shared, method, route, headers, named):
    response = shared.api.http.request(method, f"/v1/sandboxes{route}", headers=headers)
    assert named in problem(response, 400, "invalid_request")


def test_an_unknown_route_or_method_is_a_problem_document(api):
    assert "/v1/nothing" in problem(api.http.get("/v1/nothing"), 404, "not_found")
    response = api.http.put("/v1/sandboxes")
    problem(response, 405, "method_not_allowed")
    assert sorted(response.headers["allow"].split(",")) == ["GET", "HEAD", "POST"]


def test_an_oversized_body_is_refused_before_it_is_sent_or_once_it_shows(server, api):
    with plain_client(server) as client:
        headers = authorized(api, **{"Content-Length": str(8 * MIB + 1)})
        client.request("POST", "/v1/sandboxes", headers=headers)
        assert json.load(client.getresponse())["code"] == "too_large"
    of_unknown_length = (b" " * MIB for _ in range(9))
    problem(api.http.post("/v1/sandboxes", content=of_unknown_length), 413, "too_large")


def test_an_early_refusal_reaches_a_client_that_is_still_uploading(server, api):
    with plain_client(server) as client:
        client.request("PUT", "/v1/sandboxes/none/files?path=a", bytes(64 * MIB), authorized(api))
        assert json.load(client.getresponse())["code"] == "sandbox_not_found"


def test_a_guests_file_is_served_as_bytes_whatever_its_name_or_stated_size(shared):
    shared.write("page.html", b"<script>alert(1)</script>")
    headers = shared.api.http.get(f"{shared.path}/files?path=page.html").headers
    assert headers["content-type"] == "application/octet-stream"
    assert headers["x-content-type-options"] == "nosniff"
    for made_up in ["/proc/version", "/sys/class/net/lo/mtu"]:
        assert shared.read(made_up).decode() == shared.run("cat", made_up) + "\n"


# Attach tokens and listeners


def test_an_attach_token_opens_its_command_and_nothing_else(server, shared):
    mine, other = shared.start("echo", "mine"), shared.start("echo", "other")
    url, token = mine.attach["url"], mine.attach["token"]
    assert url == f"{server.url}/v1/attach/{shared.id}/{mine.id}"
    assert mine.output().stdout == b"mine\n"
    assert "event: exit" in anonymous(url, params={"token": token}).text

    holder = server.client(token)
    for response in [
        anonymous(url),
        shared.api.http.get(url),
        holder.http.get(other.attach["url"]),
        holder.http.get(mine.path),
        holder.http.post(f"{mine.path}/attach"),
        anonymous(url, params={"token": "9" + token}),
    ]:
        problem(response, 401, "unauthenticated")
    log = server.log.read_text()
    assert urlsplit(url).path in log and token.split(".")[1] not in log


def test_a_page_on_any_origin_may_attach_but_not_call_the_api(shared):
    attach, origin = shared.start("true").attach, {"Origin": "https://example.com"}
    asking = {"Access-Control-Request-Method": "GET", **origin}
    preflight = anonymous(attach["url"], "OPTIONS", headers=asking)
    assert "authorization" in preflight.headers["access-control-allow-headers"].lower()
    stream = anonymous(attach["url"], params={"token": attach["token"]}, headers=origin)
    for response in [preflight, stream, anonymous(attach["url"], headers=origin)]:
        assert response.headers["access-control-allow-origin"] == "*"
    assert (
        "access-control-allow-origin"
        not in shared.api.http.get(shared.path, headers=origin).headers
    )


def test_an_attach_url_follows_the_host_header_only_if_that_is_a_host(shared):
    def start(host):
        body = {"cmd": ["true"]}
        return shared.api.http.post(f"{shared.path}/commands", json=body, headers={"Host": host})

    url = start("example.com:8080").json()["attach"]["url"]
    assert url.startswith("http://example.com:8080/v1/attach/")
    assert "Host" in problem(start("example.com/path?"), 400, "invalid_request")


@pytest.mark.usefixtures("api")
def test_the_data_listener_serves_output_and_no_api(server, shared):
    earlier = shared.start("echo", "earlier")
    server.kill()
    server.start("--data-listen", "127.0.0.1:0")
    later = shared.start("echo", "later")
    data_url = f"http://{urlsplit(later.attach['url']).netloc}"
    assert data_url != server.url
    assert later.output().stdout == b"later\n"
    problem(shared.api.http.get(data_url + shared.path), 404, "not_found")

    # A token outlives the server that signed it.
    earlier.attach["url"] = earlier.attach["url"].replace(server.url, data_url)
    assert earlier.output().stdout == b"earlier\n"


@pytest.mark.host_only
@pytest.mark.usefixtures("api")
def test_tls_serves_both_http_versions_past_a_silent_client(server, shared, tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    request = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=test"
    names = ["-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*request.split(), *names, "-out", cert, "-keyout", key], check=True)
    server.kill()
    server.start("--tls-cert", str(cert), "--tls-key", str(key))
    url = f"https://{server.address}"

    def curl(version, route, *options):
        bearer = f"Authorization: Bearer {shared.api.key}"
        command = ["curl", "-sSf", "--noproxy", "*", "--cacert", cert, f"--http{version}"]
        command += ["-H", bearer, "-w", "\n%{http_version}", *options, url + route]
        body, _, spoken = subprocess.check_output(command, text=True).rpartition("\n")
        assert spoken == version
        return json.loads(body)

    with socket.create_connection(("127.0.0.1", urlsplit(url).port)):
        for version in ["1.1", "2"]:
            attach = curl(version, f"{shared.path}/commands", "-d", '{"cmd": ["true"]}')["attach"]
            assert attach["url"].startswith(f"{url}/")
    trust = ssl.create_default_context(cafile=cert)
    stream = anonymous(attach["url"], params={"token": attach["token"]}, verify=trust)
    assert "event: exit" in stream.text
    with pytest.raises(httpx.TransportError):
        anonymous(f"{server.url}/healthz")


def test_the_listener_outlasts_a_lack_of_descriptors(server):
    def complaints():
        return server.log.read_text().count("cannot accept a connection")

    earlier, limits = complaints(), resource.prlimit(server.pid, resource.RLIMIT_NOFILE)
    highest = max(map(int, os.listdir(f"/proc/{server.pid}/fd")))
    with ExitStack() as undo:
        undo.callback(resource.prlimit, server.pid, resource.RLIMIT_NOFILE, limits)
        resource.prlimit(server.pid, resource.RLIMIT_NOFILE, (highest + 1, limits[1]))
        for _ in range(highest + 1):
            undo.enter_context(plain_client(server)).connect()
        wait_until(lambda: complaints() > earlier, "the server has no descriptor left")
    assert anonymous(f"{server.url}/healthz").status_code == 200


# Usage and metrics


def test_usage_outlives_its_sandbox_and_can_be_filtered(api):
    sandbox = api.create(metadata={"customer": "acme"})
    sandbox.run("python3", "-c", "sum(range(10**6))")
    sandbox.delete()

    usage = api.get("/v1/usage", **{"metadata.customer": "acme"})
    assert usage["sandboxes"] == 1 and usage["cpu_seconds"] > 0 and usage["running_seconds"] > 0
    assert usage["memory_mib_seconds"] == pytest.approx(usage["running_seconds"] * MEMORY_MIB)
    assert api.get("/v1/usage", **{"metadata.customer": "other"})["sandboxes"] == 0
    assert api.get("/v1/usage", to="2020-01-01T00:00:00Z")["running_seconds"] == 0


def test_metrics_follow_requests_operations_and_the_host(server, api):
    def scrape():
        lines = server.admin.request("GET", "/metrics").text.splitlines()
        samples = (line.rsplit(" ", 1) for line in lines if not line.startswith("#"))
        return {name: float(value) for name, value in samples}

    before = scrape()
    sandbox = api.create()
    sandbox.info()
    api.http.get("/v1/sandboxes/none")
    api.http.request("UNHEARD", "/unheard")
    after = scrape()

    route = 'method="GET",route="/v1/sandboxes/{sandbox}"'
    created = 'kind="create",outcome="succeeded"'
    for name, rise in {
        f'warren_http_requests_total{{{route},status="200"}}': 1,
        f'warren_http_requests_total{{{route},status="404"}}': 1,
        f"warren_http_request_duration_seconds_count{{{route}}}": 2,
        f"warren_operations_total{{{created}}}": 1,
        f"warren_operation_duration_seconds_count{{{created}}}": 1,
        'warren_sandboxes{state="running"}': 1,
        "warren_memory_reserved_bytes": MEMORY_MIB * MIB,
    }.items():
        assert after[name] - before.get(name, 0) == rise, name
    assert after[f'warren_vmm{{vmm="{sandbox.info()["vmm"]}"}}'] == 1
    assert after["warren_vms"] >= 1 and after["warren_store_free_bytes"] > 0
    assert after["warren_memory_capacity_bytes"] >= after["warren_memory_reserved_bytes"]
    assert not [name for name in after if sandbox.id in name or "unheard" in name.lower()]
