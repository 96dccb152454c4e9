"""The pages of events, keys, projects, usage and storage."""

import re

import pytest

expect = pytest.importorskip("playwright.sync_api", reason="the console needs playwright").expect
pytestmark = pytest.mark.host_only


def test_an_owner_makes_a_key_whose_doings_show_in_events_and_whose_session_has_its_role(
    tab, server, api
):
    theirs = api.create(name="theirs")
    tab.sign_in()
    tab.follow("Keys")
    tab.button("New key").click()
    tab.submit("Create", Name="alice")
    alice = server.client(tab.find("textbox", "Key").input_value())
    tab.button("Done").click()
    expect(tab.row("Keys", "alice")).to_contain_text("member")

    tab.follow("Events")
    expect(tab.row("Events", "name=alice")).to_contain_text("key.created")
    alice.create(name="hers").delete()
    expect(tab.row("Events", "sandbox.deleted")).to_contain_text(re.compile("hers.*alice"))
    tab.find("textbox", "Sandbox").fill("hers")
    tab.button("Filter").click()
    expect(tab.row("Events", "theirs")).to_have_count(0)
    expect(tab.row("Events", "sandbox.created")).to_have_count(1)

    tab.button("Sign out").click()
    tab.find("textbox", "API key").fill(alice.key)
    tab.button("Sign in").click()
    expect(tab.page.get_by_role("banner")).to_contain_text("as member")
    tab.follow("Sandboxes")
    tab.button("Delete theirs").click()
    expect(tab.submit("Delete")).to_contain_text("made that sandbox")
    assert theirs.exists()


@pytest.mark.extra
def test_the_list_of_sandboxes_waits_for_events_and_does_not_poll(tab, sandbox):
    asked = []
    tab.page.on("request", lambda request: asked.append(request.url.partition("?")[0]))
    tab.sign_in()

    def count(end):
        return sum(url.endswith(end) for url in asked)

    # Each measure of the sandbox's use is a period in which the list could have been polled.
    for _ in range(3):
        tab.page.wait_for_event("request", lambda request: request.url.endswith("/metrics"))
    assert count("/v1/sandboxes") < count("/metrics")
    sandbox.pause()
    expect(tab.row("Sandboxes", sandbox.id)).to_contain_text("paused")


@pytest.mark.extra
def test_an_admin_sets_a_quota_opens_the_project_reads_its_usage_and_prunes_it(tab, server, api):
    name = api.get(f"/v1/projects/{api.project}")["name"]
    gone = api.create(checkpoint_interval_s=0, undo=False)
    left = gone.checkpoint()["id"]
    gone.delete()

    tab.sign_in(key=server.admin.key)
    tab.follow("Projects")
    tab.button(f"Quotas of {name}").click()
    tab.answer("Save", Sandboxes="7")
    expect(tab.row("Projects", name)).to_contain_text("0 of 7")
    tab.button(f"Open {name}").click()
    expect(tab.page.get_by_role("banner")).to_contain_text(f"{name} as admin")

    tab.follow("Usage")
    for period, columns in [("daily", 30), ("hourly", 48)]:
        tab.find("combobox", "Period").select_option(period)
        chart = tab.find("region", "Running")
        expect(chart.locator("rect")).to_have_count(columns)
        expect(chart.locator("strong")).to_have_text(re.compile(r"0\.0*[1-9]\d* h"))

    tab.follow("Storage")
    expect(tab.row("Storage", left)).to_contain_text("its sandbox is deleted")
    tab.button("Prune").click()
    tab.answer("Delete")
    expect(tab.page.locator("main")).to_contain_text("The project stores nothing")
    assert api.items("/v1/checkpoints") == []
