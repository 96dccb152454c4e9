"""A person decides what the gateway holds, and sees the rules that hold it."""

import pytest

expect = pytest.importorskip("playwright.sync_api", reason="the console needs playwright").expect
pytestmark = pytest.mark.host_only

MARKUP = "<img src=x onerror=alert(1)>"
HOST_KEY = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIOMqqnkVzrm0SdG6UOoqKLsabgH5C9okWi0dh2l9GKJl"


def row(tab, text):
    return tab.find("list", "Approvals").get_by_role("listitem").filter(has_text=text)


def choice(tab, text, label):
    return row(tab, text).get_by_role("button", name=label)


@pytest.mark.extra
def test_a_request_is_approved_once_or_always_as_the_dialog_says(tab, api, webhook):
    sandbox = webhook.create_sandbox()
    path = f"{sandbox.path}/network"
    rule = {"host": webhook.host, "action": "ask"}
    api.request("PUT", path, json={"allow": [webhook.host], "requests": [rule]})
    tab.sign_in()
    tab.follow("Approvals")
    expect(tab.page.locator("main")).to_contain_text("Nothing is waiting")

    sandbox.start("sh", "-c", f"{webhook.command('/one?a=b')} && {webhook.command('/two')}")
    expect(row(tab, "/one?a=b")).to_contain_text("min left")
    expect(tab.find("link", "Approvals 1")).to_be_visible()
    choice(tab, "/one", "Approve once").click()
    choice(tab, "/two", "Always").click()
    expect(tab.page.get_by_role("dialog")).to_contain_text(
        f"Allows POST at and below /two on {webhook.host}"
    )
    tab.answer("Always allow")
    expect(tab.find("link", "Approvals")).to_be_visible()
    added = {"host": webhook.host, "methods": ["POST"], "path_prefix": "/two", "action": "allow"}
    assert api.get(path)["requests"] == [added, rule]

    api.request("PUT", path, json={"ask": [webhook.host]})
    sandbox.start("sh", "-c", webhook.command("/three"))
    tab.open(f"sandboxes/{sandbox.id}/network")
    choice(tab, f"Connection to {webhook.host}", "Always").click()
    expect(tab.page.get_by_role("dialog")).to_contain_text(f"all traffic to {webhook.host},")
    tab.answer("Always allow")
    expect(tab.find("list", "Allowed")).to_contain_text(webhook.host)


@pytest.mark.extra
def test_a_request_stays_text_and_cannot_move_under_a_click(tab, api):
    sandbox = api.create(network={"ask": ["held.invalid"]}, undo=False)
    tab.sign_in()
    tab.follow("Approvals")
    for name in ("first", "second", "third"):
        sandbox.start("curl", f"http://held.invalid/{name}/&lt;b&gt;")
        expect(row(tab, f"/{name}/&lt;b&gt;")).to_be_visible()
    first, second, third = (it["id"] for it in api.items("/v1/approvals"))

    # The gateway lets no request with such a path through, so the reply is altered.
    def with_markup_in_a_path(route):
        page = route.fetch().json()
        page["items"].append(page["items"][-1] | {"id": "odd", "path": f"/{MARKUP}\u202e"})
        route.fulfill(json=page)

    tab.page.route("**/v1/approvals?*", with_markup_in_a_path)
    aimed_at = choice(tab, "/second", "Deny")
    aimed_at.hover()
    place = aimed_at.bounding_box()
    api.post(f"/v1/approvals/{first}", decision="deny")
    expect(row(tab, "/first")).to_contain_text("ended")
    expect(choice(tab, "/first", "Approve once")).to_be_disabled()
    expect(row(tab, f"/{MARKUP}\\u{{202e}}")).to_be_visible()
    expect(tab.page.locator("main img, main b")).to_have_count(0)
    assert aimed_at.bounding_box() == place
    tab.page.unroute_all(behavior="wait")

    # Once the pointer has left, the rows close up, and ignore a click that comes at that moment.
    expect(aimed_at).to_be_enabled()
    aimed_at.evaluate("""(button) => new MutationObserver((_, observer) => {
      observer.disconnect();
      button.click();
    }).observe(button.closest("ul"), { childList: true })""")
    tab.page.mouse.move(0, 0)
    expect(row(tab, "/first")).to_have_count(0)
    choice(tab, "/third", "Deny").click()
    expect(row(tab, "/third")).to_contain_text("denied")
    assert [it["id"] for it in api.items("/v1/approvals")] == [second], f"only {third} was denied"


def test_the_network_tab_shows_every_rule_and_an_edit_keeps_them(tab, api):
    api.request("PUT", "/v1/secrets/key", json={"value": "unused"})
    sandbox = api.create(undo=False)
    sandbox.sh("getent ahostsv4 held.invalid. || true")
    path = f"{sandbox.path}/network"
    aws = {"access_key_id": "AKIDEXAMPLE", "secret": "key", "services": ["s3"]}
    ssh = {"user": "git", "secret": "key", "host_key": HOST_KEY}
    rules = {
        "ask": ["held.invalid"],
        "ask_timeout_s": 90,
        "requests": [{"host": "api.invalid", "methods": ["GET"], "action": "allow"}],
        "git": [{"host": "git.invalid", "repository": "team/app", "push": ["refs/heads/a/*"]}],
        "inject": [{"host": "*.amazonaws.com", "aws": aws}, {"host": "git.invalid:22", "ssh": ssh}],
    }
    api.request("PUT", path, json=rules)
    tab.sign_in()
    tab.open(f"sandboxes/{sandbox.id}/network")
    for title, text in [
        ("Needs approval", "held.invalid"),
        ("Request rules", "allow: GET on any path"),
        ("Git repositories", "push to refs/heads/a/*"),
        ("Credentials added for", "AWS signing for s3"),
        ("Credentials added for", "SSH as git"),
    ]:
        expect(tab.find("list", title)).to_contain_text(text)
    expect(tab.row("Gateway log", "held.invalid").first).to_contain_text("now needs approval")

    host = tab.find("textbox", "Host to allow")
    host.fill("held.invalid")
    host.press("Enter")
    expect(tab.page.get_by_role("alert")).to_contain_text("the policy asks about held.invalid")
    host.fill("*.invalid")
    host.press("Enter")
    expect(tab.notice("Allowed *.invalid, but held.invalid still needs approval")).to_be_visible()
    assert (rules | {"allow": ["*.invalid"]}).items() <= api.get(path).items()
