"""The pages that are not about one sandbox."""

import os
import subprocess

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


@pytest.mark.extra
def test_a_build_is_followed_across_a_break_and_cancelled_and_can_be_edited(tab):
    script = "for n in $(seq 600); do echo line-$n.; sleep 1; done"
    log = build(tab, script)
    expect(log).to_contain_text(f"[2/2] RUN {script}")
    expect(log).to_contain_text("line-1.")
    with tab.offline():
        expect(tab.page.get_by_role("alert")).to_contain_text("no answer from the server")
        seen = log.text_content().count("line-")
    expect(log).to_contain_text(f"line-{seen + 3}.")
    expect(tab.page.get_by_role("alert")).to_have_count(0)
    assert log.text_content().count("line-1.") == 1

    tab.follow("Templates")
    expect(tab.row("Builds", "app")).to_contain_text("building")
    tab.follow("app")
    tab.button("Cancel build").click()
    expect(tab.page.get_by_role("alert")).to_contain_text("the build was cancelled")
    expect(tab.page.get_by_role("status")).to_have_text("cancelled")

    tab.button("Edit and try again").click()
    dialog = tab.page.get_by_role("dialog")
    expect(dialog.get_by_label("Dockerfile")).to_have_value(f"FROM base\nRUN {script}")
    expect(dialog).not_to_contain_text("exists")
    dialog.get_by_label("Name").fill("base:latest")
    expect(dialog).to_contain_text("The template base exists")
    tab.button("Cancel").click()
    tab.follow("Templates")
    expect(tab.row("Builds", "app")).to_contain_text("cancelled")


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


def test_the_reference_says_how_to_authenticate_and_its_examples_run(tab, api):
    tab.sign_in()
    tab.follow("API reference")
    expect(tab.find("region", "Authentication")).to_contain_text("Authorization: Bearer KEY")
    expect(tab.find("region", "Authentication")).to_contain_text(f"WARREN_URL={api.url} ")

    def example(search, summary):
        tab.find("searchbox", "Filter").fill(search)
        route = tab.page.locator(".route").filter(has_text=summary)
        route.locator("summary").first.click()
        return route.locator(".example").text_content()

    assert 'POST "$WARREN_URL/v1/sandboxes"' in example("create sandbox", "Create a sandbox")
    variables = {"WARREN_URL": api.url, "WARREN_API_KEY": api.key, "SECRET": "token"}
    command = ["sh", "-c", example("secret put", "/v1/secrets/{secret}")]
    subprocess.run(command, env={"PATH": os.environ["PATH"], **variables}, check=True, timeout=60)
    assert [it["name"] for it in api.items("/v1/secrets")] == ["token"]


def test_a_bad_value_is_refused_with_its_field_and_rule(tab, api):
    tab.page.goto(api.url)
    tab.page.get_by_label("API key").fill(f"\u201c{api.key}\u201d")
    tab.button("Sign in").click()
    expect(tab.page.get_by_role("alert")).to_contain_text("API key must be ASCII")

    tab.sign_in()
    tab.button("New sandbox").click()
    for value in ("-1", "512.5", "99999999999"):
        alert = tab.submit("Create", Memory=value).get_by_role("alert")
        expect(alert).to_have_text("Memory, MiB must be a whole number from 256 to 65536.")
    assert api.sandboxes() == []

    ranges = tab.page.evaluate("async () => (await import('/console/api/limits.js')).RANGES")
    schemas = api.get("/openapi.json")["components"]["schemas"]
    fields = schemas["ForkSandbox"]["properties"] | schemas["CreateSandbox"]["properties"]
    assert ranges == {it: [fields[it]["minimum"], fields[it]["maximum"]] for it in ranges}


def test_all_of_a_secrets_hosts_are_read_and_changed_without_its_value(tab, api):
    hosts = [f"service-number-{n}.example.com" for n in range(12)]
    api.request("PUT", "/v1/secrets/token", json={"value": "old", "hosts": hosts})
    tab.sign_in()
    tab.follow("Secrets")
    cell = tab.page.get_by_role("cell").filter(has_text=hosts[-1])
    assert cell.evaluate("it => it.scrollWidth <= it.clientWidth"), "some are cut off"
    tab.button("Hosts of token").click()
    expect(tab.find("textbox", "Hosts")).to_have_value("\n".join(hosts))
    expect(tab.submit("Save", Hosts="*").get_by_role("alert")).to_contain_text("an admin key")
    tab.answer("Save", Hosts="\n".join(hosts[-2:]))
    assert api.items("/v1/secrets")[0]["hosts"] == hosts[-2:]


def test_a_policy_is_read_as_the_gateway_reads_it(tab, server):
    tab.page.goto(server.url)
    policy = {
        "allow": ["*.Example.org.", "db.example.net:5432", "203.0.113.0/24", "b\u00fccher.example"],
        "deny": ["admin.example.org", "www.example.org:80", "203.0.113.128/25", "2001:db8::/32"],
        "ask": ["*.ask.example.org", "*.example.net", "203.0.113.0/28", "b.example.org:80"],
    }
    expected = {
        ("a.b.example.org", 443): True,
        ("a.example.org", 22): False,
        ("example.org", 443): False,
        ("admin.example.org", None): False,
        ("www.example.org", None): True,
        ("www.example.org", 80): False,
        ("db.example.net", 5432): True,
        ("db.example.net", 443): False,
        ("203.0.113.70", 22): True,
        ("203.0.113.7", 22): False,
        ("a.ask.example.org", 443): False,
        ("b.example.org", 80): False,
        ("b.example.org", 443): True,
        ("203.0.113.200", 22): False,
        ("xn--bcher-kva.example", 443): True,
    }
    decide = """async ([policy, host, port]) =>
        (await import("/console/sandbox/policy.js")).decide(policy, { host, port }).allowed"""
    assert {it: tab.page.evaluate(decide, [policy, *it]) for it in expected} == expected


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


def test_a_private_key_is_pasted_or_chosen_with_its_line_breaks(tab, api, tmp_path):
    file = tmp_path / "key"
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", file], check=True)
    tab.sign_in()
    tab.follow("Secrets")
    dialog = tab.page.get_by_role("dialog")

    tab.button("New secret").click()
    dialog.get_by_label("Value").focus()
    tab.page.keyboard.insert_text(file.read_text())
    with tab.page.expect_request("**/secrets/pasted") as pasted:
        tab.answer("Save", Name="pasted")

    tab.button("New secret").click()
    dialog.locator("[type=file]").set_input_files(file.with_suffix(".pub"))
    expect(dialog).to_contain_text("key.pub is not an SSH private key")
    dialog.locator("[type=file]").set_input_files(file)
    expect(dialog.get_by_placeholder("An SSH private key")).to_be_visible()
    with tab.page.expect_request("**/secrets/chosen") as chosen:
        tab.answer("Save", Name="chosen")

    assert {it.value.post_data_json["value"] for it in (pasted, chosen)} == {file.read_text()}
    assert {it["name"] for it in api.items("/v1/secrets")} == {"pasted", "chosen"}
