"""The pages that are not about one sandbox."""

import pytest
from harness import MEMORY_MIB, VMM

expect = pytest.importorskip("playwright.sync_api", reason="the console needs playwright").expect
pytestmark = pytest.mark.host_only


def build(tab, script):
    """Returns the log's element."""
    tab.sign_in()
    tab.follow("Templates")
    tab.button("Build a template").click()
    tab.answer("Build", Name="app", Dockerfile=f"FROM base\nRUN {script}", Memory=str(MEMORY_MIB))
    return tab.find("log", "Build log")


def test_a_build_shows_its_steps_and_can_be_cancelled(tab):
    expect(build(tab, "sleep infinity")).to_contain_text("[2/2] RUN sleep infinity")
    tab.button("Cancel build").click()
    expect(tab.page.get_by_role("alert")).to_contain_text("the build was cancelled")
    expect(tab.page.get_by_role("status")).to_have_text("cancelled")


@pytest.mark.long
def test_a_build_shows_its_output_and_makes_a_template(tab):
    expect(build(tab, "echo made-$((6 * 7))")).to_contain_text("made-42")
    expect(tab.page.get_by_role("status")).to_have_text("succeeded")
    tab.follow("Templates")
    expect(tab.button("New sandbox from app")).to_be_visible()


def test_a_secret_is_set_and_deleted_and_a_refusal_says_why(tab, api):
    tab.sign_in()
    tab.follow("Secrets")
    tab.button("New secret").click()
    dialog = tab.submit("Save", Name="not a name", Value="hunter2", Hosts="api.example.com")
    expect(dialog.get_by_role("alert")).to_contain_text("invalid_request")
    tab.answer("Save", Name="token")
    expect(tab.row("Secrets", "token")).to_contain_text("api.example.com")
    assert [it["name"] for it in api.items("/v1/secrets")] == ["token"]
    tab.button("New secret").click()
    dialog = tab.submit("Save", Name="token", Value="another")
    expect(dialog.get_by_role("alert")).to_contain_text("already")
    tab.page.keyboard.press("Escape")
    tab.button("Delete token").click()
    tab.answer("Delete")
    assert api.items("/v1/secrets") == []


def test_an_admin_sees_nodes_and_the_reference_has_every_route(tab, api, server):
    tab.sign_in(key=server.admin.key)
    tab.follow("Nodes")
    for node in server.admin.items("/v1/nodes"):
        row = tab.row("Nodes", node["name"]).filter(has_text="ready")
        expect(row).to_contain_text(VMM)

    tab.follow("API reference")
    routes = tab.page.locator(".route")
    expect(routes).to_have_count(sum(map(len, api.get("/openapi.json")["paths"].values())))
    routes.evaluate_all("all => all.forEach(route => { route.open = true })")
    expect(routes.filter(has_text="/rollback")).to_contain_text("keep_current")


def test_it_is_light_or_dark_as_the_system_is(tab, server):
    tab.page.goto(server.url)
    for scheme, colour in [("light", "rgb(247, 247, 245)"), ("dark", "rgb(16, 18, 20)")]:
        tab.page.emulate_media(color_scheme=scheme)
        expect(tab.page.locator("body")).to_have_css("background-color", colour)


def test_branches_keep_to_their_lanes_and_siblings_share_one(tab, server):
    tab.page.goto(server.url)
    # Each is a node and its parent, newest first.
    tree = ["na", "xa", "ya", "zw", "wb", "ab", "b"]
    lay_out = """async (tree) => (await import("/console/sandbox/graph.js"))
        .layOut(tree.map(([id, parent]) => ({ id, parent })))
        .map(({ slice }) => [slice.lane, slice.leaving ?? null, slice.arriving])"""
    assert tab.page.evaluate(lay_out, tree) == [
        [0, 0, []],
        [1, 0, []],
        [1, 0, []],
        [1, 1, []],
        [1, 1, [1]],
        [0, 0, [0]],
        [0, None, [0, 1]],
    ]


def test_a_secret_is_neither_changed_by_pasting_nor_made_again_by_replacing(tab, api):
    api.request("PUT", "/v1/secrets/token", json={"value": "old", "hosts": ["api.example.com"]})
    tab.sign_in()
    tab.follow("Secrets")
    tab.button("Replace token").click()
    dialog = tab.page.get_by_role("dialog")
    dialog.get_by_label("Value").focus()
    tab.page.keyboard.insert_text("two\nlines")
    expect(dialog).to_contain_text("line breaks")
    expect(dialog.get_by_label("Value")).to_have_value("")

    api.delete("/v1/secrets/token")
    expect(tab.submit("Save", Value="new")).to_contain_text("it may have been deleted")
    assert api.items("/v1/secrets") == []
