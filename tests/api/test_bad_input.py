"""Bad input is refused by the name of its fault."""

import json

import pytest
from harness import MIB

from .replies import KIB, authorized, plain_client, problem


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


def test_a_reply_says_whether_the_connection_takes_another_request(server, shared):
    def upload(sandbox, body, **headers):
        route = f"/v1/sandboxes/{sandbox}/files?path=a"
        client.request("PUT", route, body, authorized(shared.api, **headers))
        reply = client.getresponse()
        reply.read()
        return reply.status < 400, reply.getheader("Connection")

    with plain_client(server) as client:
        assert upload(shared.id, b"whole") == (True, None)
        assert upload(shared.id, iter([b"in", b"chunks"])) == (True, None)
        assert upload("none", b"") == (False, None)
        assert upload("none", b"part", **{"Content-Length": "100"}) == (False, "close")


def test_a_guests_file_is_served_as_bytes_whatever_its_name_or_stated_size(shared):
    shared.write("page.html", b"<script>alert(1)</script>")
    headers = shared.api.http.get(f"{shared.path}/files?path=page.html").headers
    assert headers["content-type"] == "application/octet-stream"
    assert headers["x-content-type-options"] == "nosniff"
    for made_up in ["/proc/version", "/sys/class/net/lo/mtu"]:
        assert shared.read(made_up).decode() == shared.run("cat", made_up) + "\n"
