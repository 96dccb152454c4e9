"""Attach tokens, and the listeners."""

import json
import os
import resource
import socket
import ssl
import subprocess
from contextlib import ExitStack
from urllib.parse import urlsplit

import httpx
import pytest
from harness import CLUSTER, wait_until

from .replies import anonymous, plain_client, problem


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
    assert urlsplit(url).path in log and token.split(".")[-1] not in log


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


@pytest.mark.one_machine("the cluster has a public URL")
def test_an_attach_url_follows_the_host_header_only_if_that_is_a_host(shared):
    def start(host):
        body = {"cmd": ["true"]}
        return shared.api.http.post(f"{shared.path}/commands", json=body, headers={"Host": host})

    url = start("example.com:8080").json()["attach"]["url"]
    assert url.startswith("http://example.com:8080/v1/attach/")
    assert "Host" in problem(start("example.com/path?"), 400, "invalid_request")


@pytest.mark.usefixtures("api")
@pytest.mark.one_machine("only the API has a balancer")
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
    url = f"https://{server.address}"
    behind_a_proxy = ["--public-url", url] if CLUSTER else []
    server.start("--tls-cert", str(cert), "--tls-key", str(key), *behind_a_proxy)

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
