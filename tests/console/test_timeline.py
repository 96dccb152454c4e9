"""A sandbox's steps: reading them, undoing them, and forking from before them."""

import re
import signal

import pytest
from harness import wait_until

expect = pytest.importorskip("playwright.sync_api", reason="the console needs playwright").expect
pytestmark = pytest.mark.host_only

UNDO, FORK = "Undo to before this step", "Fork from before this step"


def record_requests(tab, part):
    """A list that gains each URL with `part` in it."""
    urls = []
    tab.page.on("request", lambda request: part in request.url and urls.append(request.url))
    return urls


def wait_for_polls(tab, count):
    for _ in range(count):
        tab.page.wait_for_event("response", lambda response: "/steps?" in response.url)


@pytest.mark.extra
def test_a_step_is_read_and_undone_and_the_undo_is_undone(tab, webhook):
    sandbox = webhook.create_sandbox()
    sandbox.write("notes", "kept\n-- old\n")
    edit = f"sed -i 's/-- old/new/' notes; {webhook.command('/deploy')}; echo edited; exit 3"
    assert sandbox.exec("sh", "-c", edit)["stdout"] == "edited\n"
    patches = record_requests(tab, "/diff?")
    tab.sign_in()
    tab.follow(sandbox.id)
    row = tab.row("Steps", "echo edited")
    expect(row).to_contain_text(re.compile("command.*changed files.*sent outside.*exit 3"))
    expect(tab.row("Steps", "· file")).to_contain_text(re.compile("notes.*ok"))
    assert patches == []

    tab.choose_step("echo edited")

    expect(tab.find("region", "Output")).to_have_text("edited")
    expect(tab.find("list", "Outside requests")).to_have_text(f"POST {webhook.host}/deploy")
    expect(tab.find("region", "Patch").locator(".removed")).to_have_text(["--- old"])
    expect(tab.find("region", "Patch").locator(".added")).to_have_text(["+new"])

    tab.button(UNDO).click()
    tab.answer("Undo")
    expect(tab.find("region", "Last undo")).to_contain_text("Undid step 3.")
    expect(tab.find("list", "Not undone")).to_have_text(f"POST {webhook.host}/deploy")
    expect(row).to_contain_text("undone")
    expect(row.get_by_role("button")).to_have_css("text-decoration-line", "line-through")
    expect(tab.page.get_by_text("Rolled back to “After step 2")).to_be_visible()
    assert sandbox.read("notes") == b"kept\n-- old\n"

    tab.button("Undo the undo").click()
    expect(tab.notice("The undo is undone")).to_be_visible()
    expect(row).not_to_contain_text("undone")
    expect(tab.find("region", "Last undo")).to_be_hidden()
    assert sandbox.read("notes") == b"kept\nnew\n"
    assert len(patches) == 1, "the patch was polled"


@pytest.mark.extra
def test_the_timeline_follows_a_restart_and_wakes_nothing(tab, api, server):
    sandbox = api.create(checkpoint_interval_s=0)
    tab.sign_in()
    tab.open(f"sandboxes/{sandbox.id}")
    expect(tab.page.get_by_text("No steps yet")).to_be_visible()
    sandbox.sh("echo first >file")
    job = sandbox.start("sh", "-c", "echo begun >progress; sleep 600")
    expect(tab.row("Steps", "sleep 600")).to_contain_text("running")
    viewer = tab.choose_step("sleep 600")
    wait_until(lambda: "progress" in sandbox.names_in("."), "the job has begun")
    tab.button("Show the changes so far").click()
    expect(tab.find("region", "Patch")).to_contain_text("+begun")

    server.stop(signal.SIGQUIT)
    expect(tab.page.get_by_role("alert").first).to_contain_text("no answer from the server")
    server.start()

    api.post(f"{sandbox.path}/commands/{job.id}/signal", signal="KILL")
    expect(tab.row("Steps", "sleep 600")).to_contain_text("killed")
    expect(viewer).to_contain_text("killed")
    expect(tab.button("Show the patch")).to_be_visible()
    expect(tab.page.get_by_role("alert")).to_have_count(0)
    sandbox.sh("echo second >file")
    expect(tab.row("Steps", "echo second")).to_contain_text("changed files")

    # The open page is no activity, and reading a patch is no reason to wake.
    sandbox.update(idle_timeout_s=5)
    paused = sandbox.wait_for(state="paused")
    tab.page.reload()
    tab.choose_step("echo second")
    expect(tab.find("region", "Patch")).to_contain_text("-first\n+second")
    wait_for_polls(tab, 2)
    # In a cluster, replication goes on meanwhile.
    assert sandbox.info() | {"replicated_at": None} == paused | {"replicated_at": None}


def test_a_fork_from_before_a_step_is_promoted(tab, api):
    sandbox = api.create(name="trunk", checkpoint_interval_s=0)
    sandbox.write("plan", "good")
    sandbox.sh("echo bad >plan")
    tab.sign_in()
    tab.open("sandboxes/trunk")
    tab.choose_step("echo bad")
    tab.button(FORK).click()
    tab.answer("Fork", Name="retry")
    expect(tab.find("heading", "retry")).to_be_visible()
    expect(tab.row("Steps", "· file")).to_contain_text("inherited")
    (fork,) = (it for it in api.sandboxes() if it.id != sandbox.id)
    fork.sh("echo ' and better' >>plan")

    tab.open("sandboxes/trunk")
    expect(tab.find("heading", "trunk")).to_be_visible()
    tab.button("Promote a fork").click()
    tab.find("combobox", "Fork").select_option(label="retry")
    tab.answer("Promote")

    expect(tab.row("Steps", "and better")).to_be_visible()
    expect(tab.row("Steps", "echo bad")).to_contain_text("undone")
    assert sandbox.read("plan") == b"good and better\n"


@pytest.mark.extra
def test_old_steps_are_paged_and_one_whose_state_is_gone_says_so(tab, api):
    sandbox = api.create(undo=False, checkpoint_interval_s=0)
    for n in range(1, 103):
        sandbox.write(f"file-{n}.txt", "")
    tab.sign_in()
    tab.open(f"sandboxes/{sandbox.id}")
    expect(tab.row("Steps", "file-")).to_have_count(100)
    tab.button("Older steps").click()
    expect(tab.row("Steps", "file-")).to_have_count(2)

    expect(tab.choose_step("file-2.txt")).to_contain_text("The state before this step is not kept")

    expect(tab.button(UNDO)).to_be_disabled()
    expect(tab.button(FORK)).to_be_disabled()
    tab.button("Newer steps").click()
    expect(tab.row("Steps", "file-102.txt")).to_be_visible()


@pytest.mark.extra
def test_only_the_start_of_a_long_patch_is_shown(tab, sandbox):
    sandbox.sh("seq 100000 >long")
    tab.sign_in()
    tab.open(f"sandboxes/{sandbox.id}")
    expect(tab.choose_step("seq 100000")).to_contain_text("Only its start is shown")
    expect(tab.find("region", "Patch").locator("span")).to_have_count(2000)
