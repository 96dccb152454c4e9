"""The `desktop` template: E2B's desktop SDK, Playwright, MCP and the console."""

import base64
import io
import secrets
import ssl
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import httpx
import pytest
from conftest import shared
from harness import Sandbox, patience, wait_until
from sdks.conftest import SdkServer

e2b_desktop = pytest.importorskip("e2b_desktop")
playwright = pytest.importorskip("playwright.sync_api")
Image = pytest.importorskip("PIL.Image")
pytestmark = [pytest.mark.host_only, pytest.mark.long, pytest.mark.timeout(patience(3600))]

HOST = "shop.example.com:8443"
SITE = f"https://{HOST}"
LOGIN = """<title>Log in</title><body style="background: #00f">
<form method=post><input name=user autofocus><button>Log in</button></form>"""


class Shop(BaseHTTPRequestHandler):
    """Its cookie has no expiry, so only a browser that is still running has it."""

    sessions = {}

    def do_GET(self):
        user = self.sessions.get(self.headers.get("Cookie"))
        body = f'<title>Hello {user}</title><body style="background: #0f0">' if user else LOGIN
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())

    def do_POST(self):
        cookie = f"session={secrets.token_hex()}"
        form = self.rfile.read(int(self.headers["Content-Length"])).decode()
        self.sessions[cookie] = form.removeprefix("user=")
        self.send_response(303)
        self.send_header("Set-Cookie", f"{cookie}; HttpOnly; Secure")
        self.send_header("Location", "/")
        self.send_header("Content-Length", "0")
        self.end_headers()


@pytest.fixture(scope="module")
def server(internet):
    yield from shared(SdkServer(internet, "desktop"))


@pytest.fixture(scope="module", autouse=True)
def shop(internet):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(internet.certificate)
    with internet.among_mocks():
        site = ThreadingHTTPServer(("", 8443), Shop)
    site.socket = tls.wrap_socket(site.socket, server_side=True, do_handshake_on_connect=False)
    Thread(target=site.serve_forever).start()
    with site:
        yield
        site.shutdown()


def create(api):
    request = {"template": "desktop", "network": {"allow": [HOST]}}
    return Sandbox(api, api.operate("POST", "/v1/sandboxes", json=request)["id"])


def middle_of(image):
    """Which of red, green and blue are lit there."""
    image = Image.open(io.BytesIO(image)).convert("RGB")
    return tuple(it > 128 for it in image.getpixel((image.width // 2, image.height // 2)))


BLUE, GREEN = (False, False, True), (False, True, False)


def until_shown(colour, screenshot):
    wait_until(lambda: middle_of(screenshot()) == colour, f"the screen shows {colour}", 150)


def test_a_logged_in_browser_is_forked_and_both_copies_stay_logged_in(api):
    def page_of(sandbox):
        port = api.post(f"{sandbox.path}/ports", port=9222)
        headers = {"Warren-Port-Token": port["token"]}
        limit = patience(300) * 1000
        browser = driver.chromium.connect_over_cdp(port["url"], headers=headers, timeout=limit)
        browser.contexts[0].set_default_timeout(limit)
        return browser.contexts[0].pages[0]

    original, stranger = create(api), create(api)
    with playwright.sync_playwright() as driver:
        page = page_of(original)
        page.goto(SITE)
        page.fill("input", "ada")
        page.click("button")
        page.wait_for_function("document.title === 'Hello ada'")
        page.evaluate("window.unsaved = 42")

        for sandbox in (*original.fork(), original):
            page = page_of(sandbox)
            assert page.evaluate("window.unsaved") == 42
            page.goto(f"{SITE}/orders")
            assert page.title() == "Hello ada"

        page = page_of(stranger)
        page.goto(SITE)
        assert page.title() == "Log in"

    # As through `warren port`. Another address might lead to the browser of a fork's parent.
    asking = ("curl", "--header", "Host: 127.0.0.1:19222", "localhost:9222/json/version")
    assert "ws://127.0.0.1:19222/" in original.run(*asking)


def test_e2bs_desktop_sdk(api):
    desktop = e2b_desktop.Sandbox.create(resolution=(1280, 720), timeout=3600)
    assert desktop.get_screen_size() == (1280, 720)
    assert Image.open(io.BytesIO(desktop.screenshot())).size == (1280, 720)
    path = f"/v1/sandboxes/{desktop.sandbox_id}"
    api.request("PUT", f"{path}/network", json={"allow": [HOST]})

    desktop.open(SITE)
    until_shown(BLUE, desktop.screenshot)
    desktop.write("grace")
    desktop.press("enter")
    until_shown(GREEN, desktop.screenshot)
    assert desktop.get_window_title(desktop.get_current_window_id()).startswith("Hello grace")
    desktop.left_click(300, 400)
    assert desktop.get_cursor_position() == (300, 400)

    desktop.launch("xfce4-terminal")
    windows = "xdotool search --onlyvisible --class xfce4-terminal || true"
    wait_until(lambda: desktop.commands.run(windows).stdout, "a terminal has opened", 300)

    desktop.stream.start(require_auth=True)
    viewer = f"http://{desktop.get_host(6080)}"
    assert "noVNC" in httpx.get(f"{viewer}/vnc.html", timeout=patience()).text
    from websockets.sync.client import connect

    with connect(f"ws{viewer[4:]}/websockify", open_timeout=patience()) as stream:
        assert stream.recv(patience()).startswith(b"RFB ")
    desktop.stream.stop()

    # That viewer's port was public, as all are by default. The browser's is refused all the same.
    claim = {"Warren-Port-Access": "token", "Connection": "Warren-Port-Access, Warren-Port-Url"}
    reply = httpx.get(f"http://{desktop.get_host(9222)}/json", headers=claim, timeout=patience())
    assert reply.status_code == 403 and "public port" in reply.text


def test_the_guide_mcp_and_the_console_show_the_screen(api, server, guide):
    from console.conftest import open_window
    from console.tab import Tab
    from harness.mcp_client import connect

    shell = guide("docs/desktop.md", "warren create")
    shell.replacements["https://example.com"] = SITE
    shell.replacements["--allow example.com"] = f"--allow {HOST} --metadata mcp=default"
    shell.finish()
    assert Image.open(shell.folder / "screen.png").size == (1024, 768)
    (sandbox,) = api.sandboxes()
    steps = len(sandbox.steps())
    until_shown(BLUE, lambda: api.request("GET", f"{sandbox.path}/screen").content)

    with connect(api, "http", allow=HOST) as tools:
        (image,) = tools.blocks("screenshot", sandbox=sandbox.id)
    assert image.mime_type == "image/jpeg" and middle_of(base64.b64decode(image.data)) == BLUE

    with open_window() as window, window.new_page() as page:
        tab = Tab(page, server, api)
        tab.sign_in()
        tab.open(f"sandboxes/{sandbox.id}/screen")
        until_shown(BLUE, tab.find("img", "The screen").screenshot)
    assert len(sandbox.steps()) == steps


def test_the_desktop_comes_back_after_a_boot(api):
    sandbox = create(api)
    sandbox.pause(memory=False)
    sandbox.resume()
    waiting = sandbox.start("warren-desktop", "--wait")
    assert wait_until(lambda: waiting.info()["exit"], "the browser is shown", 600)["exit_code"] == 0
