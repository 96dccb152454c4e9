"""The tools of an unmodified `base` work through the gateway, with no flag and no credential."""

import base64
import io
import zipfile

import pytest
from harness.namespaces import shell

from .lab import marker
from .lab.guest import bearer
from .lab.internet import PROXY
from .lab.pages import Response

API = "api.example.com"


@pytest.fixture
def secret(guest):
    guest.set_secret("token", value := marker())
    guest.set_policy(allow=[API], inject=[bearer(API, env="API_TOKEN")])
    return value


def wheel_of(name, source):
    info = f"{name}-1.0.dist-info"
    with zipfile.ZipFile(wheel := io.BytesIO(), "w") as archive:
        archive.writestr(f"{name}.py", source)
        archive.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr(f"{info}/RECORD", "")
    return wheel.getvalue()


@pytest.mark.smoke
@pytest.mark.parametrize(("flag", "version"), [("--http1.1", "HTTP/1.1"), ("--http2", "HTTP/2")])
def test_curl_is_served_and_its_own_credential_is_replaced(guest, journal, secret, flag, version):
    own = "Authorization: Bearer guessed"
    assert guest.run("curl", "-fsS", flag, "-H", own, f"https://{API}/curl") == "served"
    [request] = journal.requests("/curl")
    assert (request.version, request.headers["authorization"]) == (version, f"Bearer {secret}")


def test_urllib_is_served(guest, journal, secret):
    script = f"import urllib.request as r; print(r.urlopen('https://{API}/urllib').read().decode())"
    assert guest.run("python3", "-c", script) == "served"
    assert journal.requests("/urllib")[0].headers["authorization"] == f"Bearer {secret}"


@pytest.mark.extra
def test_pip_installs_from_a_private_index_whose_files_are_on_another_host(
    guest, internet, journal, secret
):
    wheel = "/greeting-1.0-py3-none-any.whl"
    page = f'<!DOCTYPE html><a href="https://files.example.net{wheel}">1.0</a>'.encode()
    internet.pages.files = {
        "/simple/greeting/": Response(headers={"content-type": "text/html"}, body=[page]),
        wheel: Response(body=[wheel_of("greeting", "print('hello')")]),
    }
    guest.set_policy(allow=[API, "files.example.net"], inject=[bearer(API)])

    guest.run("pip", "install", "--index-url", f"https://{API}/simple", "greeting")
    assert guest.run("python3", "-m", "greeting") == "hello"
    assert {arrival.sni for arrival in journal.holding(secret)} == {API}


@pytest.mark.extra
def test_git_clones_and_pushes_where_basic_authentication_is_needed(guest, internet, secret):
    repository = internet.pages.repositories / "project.git"
    commit = "git -c user.name=test -c user.email=test@example.com commit -qm"
    shell(f"""
        git init -q -b main '{repository}.work' && cd '{repository}.work'
        echo first >file && git add file && {commit} first
        git clone -q --bare . '{repository}'
    """)
    credential = base64.b64encode(f"robot:{secret}".encode()).decode()
    internet.pages.git_authorization = f"Basic {credential}"
    clone = ("git", "clone", "-q", f"https://{API}/git/project.git")

    guest.allow(API)
    assert "Username" in guest.exec(*clone)["stderr"]

    basic = {"user": "robot", "secret": "token"}
    guest.set_policy(allow=[API], inject=[{"host": API, "basic": basic}])
    guest.run(*clone)
    assert guest.read("project/file") == b"first\n"
    guest.sh(f"cd project; echo second >file; {commit} second file; git push -q")
    shell(f"test $(git -C '{repository}' show main:file) = second")


def test_a_body_that_quotes_a_placeholder_passes_unchanged(guest, journal, secret):
    placeholder = guest.run("printenv", "API_TOKEN")
    assert placeholder and secret not in placeholder
    body = f"{placeholder} ${{secret:token}}"
    guest.run("curl", "-fsS", "--data-binary", body, f"https://{API}/quote")
    [request] = journal.requests("/quote")
    assert (request.body.decode(), request.headers["authorization"]) == (body, f"Bearer {secret}")


@pytest.mark.extra
def test_injection_works_through_the_operators_proxy(guest, server, journal, secret):
    with server.restarted_with(HTTPS_PROXY=f"http://{PROXY}:8080"):
        assert guest.run("curl", "-fsS", f"https://{API}/proxied") == "served"
    assert [request.method for request in journal.requests(f"{API}:443")] == ["CONNECT"]
    assert [(arrival.address, arrival.port) for arrival in journal.holding(secret)] == [
        (PROXY, 443)
    ]


@pytest.mark.parametrize("passthrough", [[], [API]], ids=["terminated", "passthrough"])
def test_a_client_hello_that_is_large_or_split_anywhere_is_read(guest, journal, passthrough):
    guest.set_policy(allow=[API], passthrough=passthrough)
    for padding, record, segment in [(0, 16384, 1), (0, 7, 100), (30_000, 16384, 1000)]:
        text = marker()
        answer = guest.probe("request_with_split_hello", API, f"/{text}", padding, record, segment)
        assert answer[1].startswith("HTTP/1.1 200") and answer[0] > padding, answer
        assert journal.wait_for(text).sni == API
