"""What a person does with a sandbox, all through the console."""

import re

import pytest
from harness import MEMORY_MIB, wait_until

expect = pytest.importorskip("playwright.sync_api", reason="the console needs playwright").expect
pytestmark = pytest.mark.host_only


@pytest.mark.extra
def test_what_is_broken_after_a_checkpoint_is_mended_by_a_rollback(tab, api):
    tab.sign_in()
    tab.button("New sandbox").click()
    tab.page.get_by_label("Checkpoint each step").uncheck()
    tab.answer("Create", Name="work", Memory=str(MEMORY_MIB))
    (sandbox,) = api.sandboxes()
    sandbox.update(checkpoint_interval_s=0)
    tab.follow("Details")
    expect(tab.find("region", "Schedule")).to_contain_text("Steps can be undoneno")

    tab.follow("Commands")
    expect(tab.run("echo $((6 * 7)) | tee answer")).to_have_text("42\nexit 0")
    tab.follow("Terminal")
    screen = tab.type_in_terminal("held=$((50 + 5)); echo is-$held")
    expect(screen).to_contain_text("is-55")

    tab.follow("Checkpoints")
    tab.button("Checkpoint now").click()
    tab.answer("Checkpoint", Name="good", Note="before the risk")
    expect(tab.row("Checkpoints", "before the risk")).to_contain_text("good")
    tab.follow("Terminal")
    tab.type_in_terminal("held=0; rm answer; echo is-$held")
    expect(screen).to_contain_text("is-0")

    tab.follow("Checkpoints")
    tab.button("Diff good").click()
    tab.submit("Compare", Under="/home/user")
    expect(tab.find("list", "Differences")).to_contain_text("removed /home/user/answer")
    tab.button("Close").click()
    tab.button("Roll back to good").click()
    tab.answer("Roll back")
    # What was left behind branches off, in a lane beside the present state's.
    left_behind = tab.row("Checkpoints", "Before a rollback").locator("circle")
    present = tab.row("Checkpoints", "Checkpoint").filter(has=tab.button("Fork now"))
    expect(present).to_contain_text("from good")
    expect(left_behind).not_to_have_attribute("cx", present.locator("circle").get_attribute("cx"))

    # The shell is the same one, as it was at the checkpoint.
    tab.follow("Terminal")
    expect(screen).not_to_contain_text("is-0")
    tab.type_in_terminal("echo $held-$(cat answer)")
    expect(screen).to_contain_text("55-42")
    for name, figure in [("CPU", r"\d+%"), ("Memory", r"MiB\d+ MiB")]:
        expect(tab.find("region", name)).to_contain_text(re.compile(figure))
        expect(tab.find("region", name).locator(".line").first).to_be_attached()


@pytest.mark.long
def test_a_checkpoint_is_forked_and_leaving_a_sandbox_ends_its_shell(tab, sandbox):
    sandbox.checkpoint(name="good")
    tab.sign_in()
    tab.open(f"sandboxes/{sandbox.id}/terminal")
    tab.type_in_terminal("true")
    tab.follow("Checkpoints")
    tab.button("Fork good").click()
    tab.answer("Fork", Name="copy")
    expect(tab.find("heading", "copy")).to_be_visible()
    tab.follow("Checkpoints")
    expect(tab.row("Checkpoints", "inherited").filter(has_text="good")).to_be_visible()
    expect(tab.button("Delete good")).to_have_count(0)
    wait_until(lambda: sandbox.metrics()["running_commands"] == 0, "leaving has ended the shell")


def test_a_sandbox_is_listed_paused_resumed_and_deleted_by_keyboard(tab, api):
    sandbox = api.create(name="box")
    tab.sign_in()
    keys, row = tab.page.keyboard, tab.row("Sandboxes", "box")
    expect(row).to_contain_text(re.compile(r"running.*\d+ MiBbase"))

    tab.tab_to(tab.button("Pause box"))
    keys.press("Enter")
    expect(tab.button("Resume box")).to_be_focused()
    tab.tab_to(tab.find("link", "box"))
    keys.press("Enter")
    for name, says in [("Commands", "not running"), ("Files", "not running"), ("Terminal", "wait")]:
        tab.tab_to(tab.find("link", name))
        keys.press("Enter")
        expect(tab.page.locator(".panel")).to_contain_text(says)
    assert sandbox.info()["state"] == "paused", "a look woke it"

    keys.press("F6")
    tab.tab_to(tab.button("Resume box"), "Shift+Tab")
    keys.press("Enter")
    expect(tab.find("region", "Terminal")).to_contain_text("connected")
    sandbox.pause()
    expect(tab.find("region", "Terminal")).to_contain_text("waiting")
    tab.tab_to(tab.button("Delete box"))
    keys.press("Enter")
    keys.press("Escape")
    assert sandbox.info()["state"] == "paused", "the terminal woke it"
    expect(tab.button("Delete box")).to_be_focused()
    keys.press("Enter")
    tab.tab_to(tab.button("Delete"))
    keys.press("Enter")
    expect(tab.page.get_by_text("No sandboxes.")).to_be_visible()
    assert not sandbox.exists()


@pytest.mark.long
def test_files_go_up_and_down_and_long_output_is_cut(tab, sandbox, tmp_path):
    name = "a #?&.txt"
    (tmp_path / name).write_text("there and back")
    tab.sign_in()
    tab.open(f"sandboxes/{sandbox.id}/files?path=/tmp")
    tab.page.locator("[type=file]").set_input_files(tmp_path / name)
    with tab.page.expect_download() as download:
        tab.button(f"Download {name}").click()
    assert sandbox.read(f"/tmp/{name}") == download.value.path().read_bytes() == b"there and back"
    (tmp_path / name).write_text("again")
    tab.page.locator("[type=file]").set_input_files(tmp_path / name)
    tab.answer("Replace")
    assert sandbox.read(f"/tmp/{name}") == b"again"

    tab.follow("Commands")
    output = tab.run("seq 5000; sleep infinity")
    expect(output).to_contain_text("5000")
    tab.button("Kill seq 5000; sleep infinity").click()
    expect(output).to_contain_text("killed")
    assert len(output.text_content().splitlines()) <= 2000


def test_a_refused_host_is_allowed_in_one_click(tab, api):
    policy = {"allow": ["kept.invalid"], "deny": ["denied.invalid"]}
    sandbox = api.create(network=policy)
    # A look-up, which the gateway answers itself. Nothing is dialled.
    sandbox.sh("for host in denied other wanted; do getent ahostsv4 $host.invalid. || true; done")
    tab.sign_in()
    tab.open(f"sandboxes/{sandbox.id}/network")
    tab.button("Allow other.invalid").first.press("ArrowUp")
    expect(tab.button("Allow wanted.invalid").last).to_be_focused()

    tab.button("Allow wanted.invalid").first.click()

    expect(tab.row("Gateway log", "wanted.invalid").first).to_contain_text("now allowed")
    policy["allow"].append("wanted.invalid")
    assert policy.items() <= api.get(f"{sandbox.path}/network").items()
    expect(tab.row("Gateway log", "denied.invalid").first).to_be_visible()
    expect(tab.button("Allow denied.invalid")).to_have_count(0)
    expect(tab.find("table", "Gateway log").locator(":focus")).to_have_count(1)

    sandbox.delete()
    expect(tab.page.get_by_role("status")).to_have_text("deleted")


@pytest.mark.extra
def test_the_log_offers_and_reports_only_what_the_policy_would_do(tab, api):
    sandbox = api.create(undo=False)
    sandbox.sh("for host in a.wild b.shut; do getent ahostsv4 $host.invalid. || true; done")
    path = f"{sandbox.path}/network"
    policy = {"allow": ["*.wild.invalid"], "deny": ["*.shut.invalid", "bad.part.invalid"]}
    tab.sign_in()
    tab.open(f"sandboxes/{sandbox.id}/network")
    expect(tab.button("Allow b.shut.invalid").first).to_be_visible()

    api.request("PUT", path, json=policy)

    expect(tab.row("Gateway log", "a.wild.invalid").first).to_contain_text("now allowed")
    expect(tab.row("Gateway log", "b.shut.invalid").first).to_contain_text("denied by *.shut")
    expect(tab.find("table", "Gateway log").get_by_role("button")).to_have_count(0)
    host = tab.find("textbox", "Host to allow")
    host.fill("B.shut.invalid.")
    host.press("Enter")
    expect(tab.page.get_by_role("alert")).to_contain_text("the policy denies *.shut.invalid")
    host.fill("*.part.invalid")
    host.press("Enter")
    expect(tab.notice("Allowed *.part.invalid, but bad.part.invalid stays denied")).to_be_visible()
    assert api.get(path)["allow"] == ["*.wild.invalid", "*.part.invalid"]


def test_an_edit_of_the_allowlist_changes_only_its_own_entry(tab, api):
    hosts = [f"{name}.invalid" for name in "abcd"]
    sandbox = api.create(network={"allow": hosts})
    path = f"{sandbox.path}/network"
    tab.sign_in()
    tab.open(f"sandboxes/{sandbox.id}/network")
    others = [{"allow": hosts[:3]}]

    def let_another_edit_come_between(route):
        if route.request.method == "PUT" and others:
            api.request("PUT", path, json=others.pop())
        route.continue_()

    tab.page.route(f"**{path}", let_another_edit_come_between)
    tab.button("Remove a.invalid").click()
    expect(tab.button("Remove a.invalid")).to_have_count(0)
    # The second half of a double click, which lands on the entry that has moved up.
    tab.button("Remove b.invalid").dispatch_event("click", {"detail": 2})
    tab.button("Remove c.invalid").click()
    expect(tab.button("Remove c.invalid")).to_have_count(0)
    assert api.get(path)["allow"] == ["b.invalid"]


@pytest.mark.extra
def test_an_upload_goes_on_when_its_tab_is_left(tab, sandbox):
    tab.sign_in()
    tab.open(f"sandboxes/{sandbox.id}/files")
    expect(tab.page.get_by_label("Directory")).to_have_value("/home/user")
    sandbox.pause()
    file = {"name": "notes.txt", "mimeType": "text/plain", "buffer": b"arrived"}
    tab.page.locator("input[type=file]").set_input_files(file)
    tab.follow("Details")
    expect(tab.page.get_by_text("Uploaded notes.txt")).to_be_visible()
    assert sandbox.read("notes.txt") == b"arrived"
