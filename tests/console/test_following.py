"""The console stays true to a sandbox that changes under it."""

import re

import pytest

expect = pytest.importorskip("playwright.sync_api", reason="the console needs playwright").expect
pytestmark = pytest.mark.host_only


def test_the_tree_names_checkpoints_and_a_rollback_cannot_seem_cancelled(tab, api):
    sandbox = api.create(checkpoint_interval_s=0)
    sandbox.sh("echo one >file")
    sandbox.checkpoint(name="first")
    sandbox.checkpoint(name="second")
    tab.sign_in()
    tab.open(f"sandboxes/{sandbox.id}/checkpoints")
    expect(tab.button("Fork After step 1: sh -ec 'echo one >file'")).to_be_visible()
    present = tab.row("Checkpoints", "Now").filter(has=tab.button("Fork now"))
    expect(present).to_contain_text("from second")
    tab.button("Delete second").click()
    tab.answer("Delete")
    expect(present).to_contain_text("from first")

    held = []
    tab.page.route("**/rollback", lambda route: held.append(route))
    tab.button("Roll back to first").click()
    dialog = tab.submit("Roll back")
    expect(dialog.get_by_role("button")).to_have_text(["Continue in the background", "Roll back"])
    tab.page.keyboard.press("Escape")
    expect(tab.notice("Still at work: Roll back to “first”")).to_be_visible()
    held.pop().continue_()
    expect(tab.notice("Rolled back to “first”")).to_be_visible()
    expect(tab.notice("Still at work")).to_have_count(0)
    by_time = re.compile(r"^Delete Before a rollback, \d\d:\d\d:\d\d$")
    expect(tab.page.get_by_role("button", name=by_time)).to_be_visible()


@pytest.mark.extra
def test_a_viewed_file_follows_the_sandbox_and_each_upload_is_accounted_for(tab, api):
    sandbox = api.create(undo=False)
    sandbox.write("notes", "first")
    saved = sandbox.checkpoint()
    tab.sign_in()
    tab.open(f"sandboxes/{sandbox.id}/files")
    tab.button("notes").click()
    contents = tab.find("region", "Contents")
    expect(contents).to_have_text("first")
    sandbox.write("notes", "second")
    expect(contents).to_have_text("second")
    sandbox.remove("notes")
    expect(tab.button("notes")).to_have_count(0)
    expect(tab.page.locator(".viewer")).to_contain_text("file_not_found")
    sandbox.rollback(saved["id"])
    expect(tab.button("notes")).to_be_visible()
    expect(contents).to_have_text("first")

    good = [f"good-{n}" for n in range(5)]
    files = [{"name": it, "mimeType": "text/plain", "buffer": b"x"} for it in ["n" * 300, *good]]
    tab.page.get_by_label("Directory").fill("/home/user/typed")
    tab.page.locator("[type=file]").set_input_files(files)
    expect(tab.notice(f"Uploaded {', '.join(good)}")).to_be_visible()
    expect(tab.notice("n" * 300)).to_contain_text("Uploading 1 of 6 failed")
    expect(tab.button("good-4")).to_be_visible()
    assert sandbox.names_in("typed") == good

    sandbox.update(idle_timeout_s=5)
    assert "idle" in sandbox.wait_for(state="paused")["reason"]


@pytest.mark.extra
def test_output_resumes_after_a_pause_a_restart_and_a_rollback(tab, api, server):
    sandbox = api.create(undo=False)
    tab.sign_in()
    tab.open(f"sandboxes/{sandbox.id}/commands")
    script = "touch feed; tail -f feed"
    output = tab.run(script)
    sandbox.sh("echo one >>feed")
    expect(output).to_have_text("one")
    saved = sandbox.checkpoint()
    sandbox.pause()
    sandbox.resume()
    sandbox.sh("echo two >>feed")
    expect(output).to_have_text("one\ntwo")
    server.kill()
    server.start()
    sandbox.sh("echo three >>feed")
    expect(output).to_have_text("one\ntwo\nthree")
    sandbox.rollback(saved["id"])
    expect(output).to_contain_text("whose output follows.one")

    tab.button(f"Kill {script}").click()
    expect(output).to_contain_text("follows.one\nkilled")
    expect(tab.row("Commands", script)).to_contain_text("killed")


@pytest.mark.extra
def test_a_terminal_that_was_left_is_no_failure_and_keeps_nothing_awake(tab, api):
    sandbox = api.create(undo=False)
    tab.sign_in()
    tab.open(f"sandboxes/{sandbox.id}/terminal")
    expect(tab.type_in_terminal("echo $((6 * 7))")).to_contain_text("42")
    saved = sandbox.checkpoint()
    tab.follow("Sandboxes")
    tab.follow(sandbox.id)
    expect(tab.row("Steps", "Terminal").locator(".status.still")).to_have_text("hung up")
    tab.follow("Commands")
    expect(tab.row("Commands", "Terminal").locator(".status.still")).to_have_text("hung up")
    tab.follow("Timeline")

    # This brings the shell back, with no client.
    sandbox.rollback(saved["id"])
    assert sandbox.metrics()["running_commands"] == 1
    sandbox.update(idle_timeout_s=3)
    assert "idle" in sandbox.wait_for(state="paused")["reason"]
