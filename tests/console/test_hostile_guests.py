"""Nothing that a guest makes can act in the console, or with its key."""

import pytest
from harness import wait_until

expect = pytest.importorskip("playwright.sync_api", reason="the console needs playwright").expect
pytestmark = pytest.mark.host_only

MARKUP = "<img src=x onerror=alert(1)><script>alert(2)<\\script>"

# Starts much sooner than http.server does.
SITE = r"""
import os, socket
listener = socket.create_server(("127.0.0.1", 8000))
while True:
    with listener.accept()[0] as peer:
        if os.fork() == 0:
            peer.recv(65536)
            peer.sendall(b"HTTP/1.0 200 OK\r\nContent-Type: text/html\r\n\r\n<title>guest</title>")
            os._exit(0)
"""

# What a guest's page can find or do, given the console's address.
ATTEMPTS = """async (console) => {
  const api = `${console}/v1/sandboxes`;
  const outcome = (promise) => promise.then(() => "done", () => "refused");
  const frame = document.createElement("iframe");
  await new Promise((onload) => {
    document.body.append(Object.assign(frame, { src: console, onload }));
  });
  // It is sent, though its answer cannot be read.
  await outcome(fetch(api, { method: "POST", mode: "no-cors", credentials: "include" }));
  return {
    stored: sessionStorage.length + localStorage.length + document.cookie.length,
    read: await outcome(fetch(api, { credentials: "include" })),
  };
}"""


def test_names_and_output_stay_text(tab, api):
    sandbox = api.create(metadata={MARKUP: MARKUP})
    sandbox.write(f"odd/{MARKUP}", MARKUP)
    sandbox.write("odd/report\u202efdp.exe", "")
    tab.sign_in()

    def shows_as_text(element):
        expect(element).to_contain_text(MARKUP)
        expect(tab.page.locator("main img, main script")).to_have_count(0)

    shows_as_text(tab.row("Sandboxes", sandbox.id))
    tab.open(f"sandboxes/{sandbox.id}/details")
    shows_as_text(tab.find("region", "Metadata"))

    tab.follow("Files")
    tab.follow("odd/")
    expect(tab.button("report\\u{202e}fdp.exe")).to_be_visible()
    tab.button(MARKUP).click()
    shows_as_text(tab.find("region", "Contents"))

    tab.follow("Commands")
    shows_as_text(tab.run(f"echo '{MARKUP}'"))

    tab.follow("Terminal")
    screen = tab.type_in_terminal(r"cat odd/*img*; printf '\e[38;2;0;0;200m%s\e[m\n' bl{u,}e")
    shows_as_text(screen)
    # Colours need styles, which the policy must let through without being loosened.
    expect(screen.get_by_text("blue", exact=True)).to_have_css("color", "rgb(0, 0, 200)")
    expect(screen.locator("span").first).to_have_css("display", "inline-block")


@pytest.mark.extra
def test_a_steps_summary_output_patch_and_requests_stay_text(tab, webhook):
    sandbox = webhook.create_sandbox()
    odd = f"{MARKUP}\u202e\x07"
    shown = f"{MARKUP}\\u{{202e}}\\u{{7}}"
    post = webhook.command("/&lt;b&gt;\u202e")
    sandbox.run("sh", "-c", f"echo '{odd}' | tee '{odd}'; {post}")
    tab.sign_in()
    tab.open(f"sandboxes/{sandbox.id}")

    viewer = tab.choose_step(shown)

    expect(viewer.locator(".summary")).to_contain_text(shown)
    expect(tab.find("region", "Output")).to_contain_text(shown)
    expect(tab.find("region", "Patch")).to_contain_text(f"+{shown}")
    expect(tab.find("list", "Outside requests")).to_contain_text("/&lt;b&gt;\\u{202e}")

    # The gateway lets no request with such a path through, so the reply is altered.
    def with_markup_in_a_path(route):
        step = route.fetch().json()
        step["outside"][0]["path"] = odd
        route.fulfill(json=step)

    tab.page.route("**/steps/*", with_markup_in_a_path)
    expect(tab.find("list", "Outside requests")).to_contain_text(shown)
    tab.page.unroute_all(behavior="wait")
    expect(tab.page.locator("main img, main script")).to_have_count(0)
    assert not {"\u202e", "\x07"} & set(tab.page.locator("main").text_content())
    tab.follow("Checkpoints")
    expect(tab.row("Checkpoints", "echo '<img src=x").first).to_be_visible()
    expect(tab.page.locator("main img, main script")).to_have_count(0)


def test_a_guests_page_cannot_use_the_consoles_key(tab, sandbox, api, server):
    sandbox.start("python3", "-Sc", SITE)
    port = api.post(f"{sandbox.path}/ports", port=8000, public=True)
    host = {"Host": port["url"].removeprefix("http://")}
    wait_until(lambda: api.http.get("/", headers=host).status_code == 200, "the guest serves")
    console = server.url.replace("127.0.0.1", "localhost")
    tab.sign_in(url=console)
    key = tab.key()
    requests = []
    tab.page.on("request", lambda request: requests.append(request))

    # In the very tab that holds the key.
    tab.page.goto(port["url"])

    expect(tab.page).to_have_title("guest")
    assert tab.page.evaluate(ATTEMPTS, console) == {"stored": 0, "read": "refused"}
    (framed,) = tab.page.main_frame.child_frames
    assert not framed.url.startswith(console)
    assert tab.page.context.cookies() == []
    of_the_guest = [it for it in requests if it.headers.get("referer", "").startswith(port["url"])]
    assert any(it.method == "POST" for it in of_the_guest)
    assert key not in str([it.headers for it in of_the_guest])
    assert [it.id for it in api.sandboxes()] == [sandbox.id]
    # Nor is the console ever served from the guest's origin.
    assert api.http.get("/console/main.js", headers=host).text == "<title>guest</title>"
