"""How a key gets into the browser, and out of it."""

import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from harness import refused, wait_until

from .tab import Tab

expect = pytest.importorskip("playwright.sync_api", reason="the console needs playwright").expect
pytestmark = pytest.mark.host_only


def test_a_link_works_once_and_signing_out_revokes_the_key(tab, api, server):
    link = tab.sign_in()
    key, links_key = tab.key(), link.rpartition(".")[2]
    assert api.key not in link and links_key not in tab.page.url + server.log.read_text()
    with refused("unauthenticated"):
        server.client(links_key).sandboxes()
    tab.follow("Nodes")
    expect(tab.page.get_by_role("alert")).to_contain_text("needs an admin key")

    with tab.page.context.new_page() as second:
        second.goto(server.url)
        expect(second.get_by_role("heading", name="Sandboxes")).to_be_visible()

    tab.button("Sign out").click()
    expect(tab.page.get_by_label("API key")).to_be_focused()
    with refused("unauthenticated"):
        server.client(key).sandboxes()
    tab.page.goto(link)
    expect(tab.page.get_by_role("alert")).to_contain_text("a link works only once")


def test_signing_out_forgets_the_key_even_if_the_server_is_away(tab):
    tab.sign_in()
    tab.page.route("**/v1/keys/*", lambda route: route.abort())
    tab.button("Sign out").click()
    expect(tab.page.get_by_role("alert")).to_contain_text("the key could not be deleted")
    assert tab.page.evaluate("sessionStorage.session") is None


def test_a_pasted_key_is_swapped_for_one_that_expires(tab, api, server):
    tab.page.goto(server.url)
    field = tab.page.get_by_label("API key")
    field.fill("wrong")
    field.press("Enter")
    expect(tab.page.get_by_role("alert")).to_contain_text("the key is not known here")
    field.fill(api.key)
    field.press("Enter")
    expect(tab.find("heading", "Sandboxes")).to_be_visible()
    assert api.key not in tab.page.evaluate("JSON.stringify([sessionStorage, localStorage])")
    (made,) = (key for key in api.items("/v1/keys") if key["name"] == "console")
    assert made["expires_at"]

    # A page that asks for nothing by itself.
    tab.follow("API reference")
    tab.find("heading", "API reference").wait_for()
    api.delete(f"/v1/keys/{made['id']}")
    tab.follow("Secrets")
    expect(tab.page.get_by_role("alert")).to_contain_text("You were signed out")


def test_the_browser_gets_a_private_file_and_no_key_in_its_arguments(tab, tmp_path):
    opener, told = tmp_path / "opener", tmp_path / "told"
    opener.write_text(f'#!/bin/sh\necho "$*$WARREN_API_KEY" >{told}.new && mv {told}.new {told}\n')
    opener.chmod(0o700)
    with ThreadPoolExecutor() as threads:
        running = threads.submit(tab.run_cli, BROWSER=str(opener))
        wait_until(told.exists, "the browser is started")
        page = Path(told.read_text().strip())
        assert "e2b_" not in str(page) and stat.S_IMODE(page.stat().st_mode) == 0o600
        tab.page.goto(page.as_uri(), wait_until="commit")
        expect(tab.find("heading", "Sandboxes")).to_be_visible()
        assert running.result().stdout == "" and not page.exists()

    failed = tab.run_cli(BROWSER="false")
    assert "false failed" in failed.stderr and "#sign-in=" in failed.stdout


@pytest.mark.extra
def test_the_browsers_tabs_sign_in_and_out_together(tab, api, server):
    tab.sign_in()
    first_key = tab.key()
    with tab.page.context.new_page() as page:
        other = Tab(page, server, api)
        other.sign_in()
        wait_until(lambda: server.client(first_key).http.get("/v1/keys").is_error, "it is revoked")
        expect(tab.find("heading", "Sandboxes")).to_be_visible()
        other.button("Sign out").click()
        expect(tab.page.get_by_label("API key")).to_be_visible()
    assert not [key for key in api.items("/v1/keys") if key["name"] == "console"]


def test_a_session_ends_with_the_key_that_signed_it_in(tab, api):
    made = api.post("/v1/keys")
    tab.sign_in(key=made["key"])
    api.delete(f"/v1/keys/{made['id']}")
    expect(tab.page.get_by_role("alert")).to_contain_text("You were signed out")
