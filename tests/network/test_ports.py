"""Reaching a server that listens on a guest's loopback."""

import asyncio
import selectors
import signal
import socket
import sqlite3
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

import httpx
import pytest
import websockets
from harness import patience

from .lab import Guest
from .lab.server import DOMAIN

PORT = 8000
PORT_CONNECTIONS = 384


@pytest.fixture(scope="module")
def site(shared_guest):
    command = shared_guest.serve(PORT)
    yield
    command.signal("SIGKILL")


@pytest.fixture
def guest(guest, site):
    yield guest
    for port in guest.api.items(f"{guest.path}/ports"):
        guest.api.delete(f"{guest.path}/ports/{port['port']}")


@pytest.fixture
def browser(internet):
    """A client to which every port's name leads to the server. It keeps cookies."""

    def resolve(request):
        internet.address_of[request.url.host] = "127.0.0.1"

    options = {"timeout": patience(), "trust_env": False, "verify": False}
    with httpx.Client(event_hooks={"request": [resolve]}, **options) as client:
        yield client


def token_of(port):
    return {"Warren-Port-Token": port["token"]}


def talk(url, *messages, headers=()):
    """What a WebSocket says first, and then to each message."""
    url = urlsplit(url)
    keyword = "extra_headers" if websockets.__version__ < "14" else "additional_headers"

    async def converse(direct):
        options = {"sock": direct, keyword: dict(headers)}
        async with websockets.connect(f"ws://{url.netloc}/", **options) as peer:
            heard = [await peer.recv()]
            for message in messages:
                await peer.send(message)
                heard.append(await peer.recv())
            return heard

    with socket.create_connection(("127.0.0.1", url.port)) as direct:
        return asyncio.run(asyncio.wait_for(converse(direct), patience()))


@pytest.mark.smoke
def test_a_private_port_opens_to_its_own_token_only(guest, browser):
    port, other = guest.expose(PORT), guest.expose(PORT + 1)
    assert urlsplit(port["url"]).hostname == f"{PORT}-{guest.id}.{DOMAIN}"
    for wrong in ({}, token_of(other), {"Authorization": f"Bearer {guest.api.key}"}):
        assert browser.get(port["url"], headers=wrong).status_code == 401

    for right in (token_of(port), {"Authorization": f"Bearer {port['token']}"}):
        seen = browser.post(f"{port['url']}/a?b=c", headers=right, content=b"body").text
        assert seen.startswith("POST /a?b=c HTTP/1.1") and seen.endswith("\r\n\r\nbody")
    assert guest.api.http.get(guest.path, headers=right).status_code == 401


def test_a_public_port_opens_to_anyone_and_has_no_api_on_its_origin(guest, browser):
    port = guest.expose(PORT, public=True)
    for path in ("/", "/healthz", "/v1/sandboxes"):
        assert browser.get(port["url"] + path).text.startswith(f"GET {path} HTTP/1.1")


def headers_in(request):
    lines = request.lower().partition("\r\n\r\n")[0].splitlines()[1:]
    return dict(line.split(": ", 1) for line in lines)


def test_a_dev_server_sees_its_own_page_as_local_and_any_other_as_foreign(guest, browser):
    port = guest.expose(PORT, public=True)
    url, local = port["url"], f"localhost:{PORT}"
    assert port["host_header"] == "local"
    own = {"Origin": url, "Referer": f"{url}/page", "X-Forwarded-Host": urlsplit(url).netloc}
    for request in (browser.post(url, headers=own).text, *talk(url, headers=own)):
        seen = headers_in(request)
        assert (seen["host"], seen["warren-port-url"]) == (local, url)
        assert (seen["origin"], seen["referer"]) == (f"http://{local}", f"http://{local}/page")
        assert not [name for name in seen if "forwarded" in name]

    neighbour = url.replace(f"{PORT}-", f"{PORT + 1}-")
    for origin, expected in ((neighbour, neighbour), (f"http://{local}", "null")):
        assert headers_in(*talk(url, headers={"Origin": origin}))["origin"] == expected

    redirect = browser.get(url, headers={"Redirect-To": "/next?a"})
    assert redirect.headers["location"] == f"{url}/next?a"


def test_a_client_can_neither_forge_nor_remove_what_the_server_is_told(guest, browser):
    url = guest.expose(PORT, public=True, host_header="local")["url"]
    sent = {"Warren-Port-Access": "token", "Own": "1"}
    sent["Connection"] = "Warren-Port-Access, warren-port-url, Host, Own"
    seen = headers_in(browser.get(url, headers=sent).text)
    assert (seen["warren-port-access"], seen["warren-port-url"]) == ("public", url)
    assert "host" in seen and "own" not in seen

    token = {"Warren-Port-Token": guest.expose(PORT, public=False)["token"]}
    assert headers_in(browser.get(url, headers=token).text)["warren-port-access"] == "token"


def test_a_port_can_keep_its_host_or_name_another(guest, browser):
    url = guest.expose(PORT)["url"]
    public = urlsplit(url).netloc
    for setting, host in (("keep", public), ("app.example.com:${PORT}", f"app.example.com:{PORT}")):
        assert guest.expose(PORT, public=True, host_header=setting)["host_header"] == setting
        assert guest.expose(PORT, public=True)["host_header"] == setting
        sent = {"Origin": url, "X-Forwarded-Host": "example.org"}
        seen = headers_in(browser.get(url, headers=sent).text)
        assert (seen["host"], seen["origin"]) == (host, url)
        assert (seen["x-forwarded-host"], seen["x-forwarded-proto"]) == (public, "http")

    body = {"port": PORT, "host_header": "a\r\nCookie: b"}
    refusal = guest.api.http.post(f"{guest.path}/ports", json=body)
    assert refusal.status_code == 400 and "host_header" in refusal.json()["detail"]


@pytest.mark.one_machine("it edits the server's own database")
def test_a_port_stored_before_there_were_host_headers_keeps_its_host(server, guest, browser):
    port = guest.expose(PORT)
    server.stop(signal.SIGQUIT)
    with closing(sqlite3.connect(server.data_dir / "warren.db")) as database:
        database.executescript(
            "DROP TABLE port_host_headers; DELETE FROM _sqlx_migrations WHERE version = 6"
        )
    server.start()
    assert guest.api.items(f"{guest.path}/ports") == [port | {"host_header": "keep"}]
    seen = headers_in(browser.get(port["url"], headers=token_of(port)).text)
    assert seen["host"] == urlsplit(port["url"]).netloc


@pytest.mark.parametrize("status, closes", [(202, False), (413, True)])
def test_only_a_refusal_tells_an_uploading_client_to_stop(guest, status, closes):
    url = urlsplit(guest.expose(PORT, public=True)["url"])
    headers = {"Host": url.netloc, "Answer-Early": status, "Content-Length": 100}
    with closing(HTTPConnection("127.0.0.1", url.port, timeout=patience())) as client:
        client.request("PUT", "/", b"part", headers)
        reply = client.getresponse()
        assert (reply.status, reply.will_close) == (status, closes)


def test_the_link_signs_a_browser_in_to_that_port_alone(guest, browser):
    port, other = guest.expose(PORT), guest.expose(PORT + 1)
    landed = browser.get(port["link"], follow_redirects=True)
    assert landed.text.startswith("GET / ") and port["token"] not in str(landed.url)
    cookie = landed.history[0].headers["set-cookie"].lower()
    assert "httponly" in cookie and "domain=" not in cookie

    assert browser.get(f"{port['url']}/next").status_code == 200
    assert browser.get(other["url"]).status_code == 401
    for kind, status in (("script", 401), ("iframe", 401), ("document", 200)):
        from_neighbour = {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": kind}
        assert browser.get(port["url"], headers=from_neighbour).status_code == status


@pytest.mark.parametrize("public", [False, True], ids=["private", "public"])
def test_nothing_of_ours_reaches_the_guest_and_all_else_does(guest, browser, public):
    port = guest.expose(PORT, public=public)
    seen = [browser.get(port["link"], follow_redirects=True).text]
    cookies = dict(browser.cookies)
    for credential in (port["token"], guest.api.key, "the-apps-own"):
        headers = {
            **token_of(port),
            "Authorization": f"Bearer {credential}",
            "Cookie": "; ".join(map("=".join, [("theme", "dark"), *cookies.items()])),
        }
        seen += [
            browser.get(port["url"], headers=headers).text,
            *talk(port["url"], headers=headers),
        ]

    assert all("theme=dark" in request for request in seen[1:])
    assert all("Bearer the-apps-own" in request for request in seen[-2:])
    for ours in (port["token"], guest.api.key, *cookies.values()):
        assert ours not in "".join(seen)


def test_a_websocket_needs_the_token_unless_its_port_is_public(guest):
    port = guest.expose(PORT)
    with pytest.raises(websockets.InvalidHandshake, match="401"):
        talk(port["url"])
    assert talk(port["url"], "text", b"\x00\xff", headers=token_of(port))[1:] == ["text", b"\0\xff"]

    guest.api.delete(f"{guest.path}/ports/{PORT}")
    assert talk(guest.expose(PORT, public=True)["url"], "text")[1:] == ["text"]


@pytest.mark.extra
def test_strangers_who_crowd_a_public_port_do_not_shut_its_owner_out(guest):
    quiet = (
        "import socket, time; s = socket.create_server(('', 9000), backlog=1024); print('ready')"
    )
    listener = guest.start("python3", "-uc", f"{quiet}; time.sleep(1000)")
    listener.wait_for_output(b"ready")
    url = urlsplit(guest.expose(9000, public=True)["url"])
    with ExitStack() as crowd, selectors.DefaultSelector() as answered:
        crowd.callback(listener.signal, "SIGKILL")
        for _ in range(PORT_CONNECTIONS + 1):
            stranger = crowd.enter_context(socket.create_connection(("127.0.0.1", url.port)))
            stranger.sendall(f"GET / HTTP/1.1\r\nHost: {url.netloc}\r\n\r\n".encode())
            answered.register(stranger, selectors.EVENT_READ)
        [(turned_away, _)] = answered.select(patience())
        assert turned_away.fileobj.recv(12) == b"HTTP/1.1 429"
        assert guest.run("echo", "served") == "served"
        # New settings must not start the count afresh.
        guest.api.patch(guest.path, metadata={"crowded": "yes"})
        assert (
            httpx.get(f"http://127.0.0.1:{url.port}", headers={"Host": url.netloc}).status_code
            == 429
        )


def test_a_closed_port_is_a_502_and_an_unexposed_one_a_404_whose_token_is_dead(guest, browser):
    assert browser.get(guest.expose(PORT + 1, public=True)["url"]).status_code == 502
    old = guest.expose(PORT)
    guest.api.delete(f"{guest.path}/ports/{PORT}")
    assert browser.get(old["url"], headers=token_of(old)).status_code == 404
    guest.expose(PORT)
    assert browser.get(old["url"], headers=token_of(old)).status_code == 401


def test_a_token_wakes_its_sandbox_outlives_a_rollback_and_opens_no_fork(guest, browser):
    checkpoint = guest.checkpoint()["id"]
    port = guest.expose(PORT)
    guest.pause()
    assert browser.get(port["url"]).status_code == 401
    assert guest.info()["state"] == "paused"
    assert browser.get(port["url"], headers=token_of(port)).status_code == 200

    guest.rollback(checkpoint, keep_current=False)
    assert browser.get(port["url"], headers=token_of(port)).status_code == 200

    fork = Guest(*guest.fork(checkpoint=checkpoint))
    url = port["url"].replace(guest.id, fork.id)
    assert browser.get(url, headers=token_of(port)).status_code == 404
    own = fork.expose(PORT)
    statuses = [browser.get(url, headers=token_of(it)).status_code for it in (port, own)]
    assert statuses == [401, 200]
    fork.delete()
