"""On a phone, everything is within the screen and wide enough to read."""

import pytest

expect = pytest.importorskip("playwright.sync_api", reason="the console needs playwright").expect
pytestmark = pytest.mark.host_only

# The text of whatever is past an edge, or is squeezed into a column of letters.
MISPLACED = """() => [...document.querySelectorAll("a, button, input, td, summary > span")]
  .filter((it) => {
    const { left, right, width, height } = it.getBoundingClientRect();
    const isSqueezed = width < 60 && height > 60 && !it.matches(".graph");
    return width > 0 && (left < 0 || right > innerWidth || isSqueezed);
  })
  .map((it) => it.textContent)"""


@pytest.mark.extra
def test_no_page_runs_off_the_edge_or_squeezes_its_text(tab, api):
    sandbox = api.create(
        name="a-sandbox-with-quite-a-long-name",
        metadata={"task": "x" * 100},
        network={"ask": ["held.invalid"], "ask_timeout_s": 3600},
    )
    sandbox.start("curl", f"http://held.invalid/{'p' * 200}")
    sandbox.sh(f"getent ahostsv4 a-long-name.refused.invalid. || echo {'word ' * 30} >{'f' * 80}")
    api.request("PUT", "/v1/secrets/token", json={"value": "v", "hosts": ["api.example.com"]})
    tab.sign_in()
    place = f"sandboxes/{sandbox.id}"
    for page, awaited in {
        "sandboxes": "a-sandbox-with",
        "approvals": "held.invalid",
        "templates": "New sandbox",
        "secrets": "api.example.com",
        "events": "secret.created",
        "usage": "Sent out",
        "storage": "used",
        "keys": "console",
        "projects": "512 MiB",
        "reference": "Create a sandbox",
        f"{place}/checkpoints": "Roll back",
        f"{place}/commands": "getent",
        f"{place}/files": "Download",
        f"{place}/network": "refused.invalid",
        f"{place}/details": "Pauses when idle",
        f"{place}/timeline": "changed files",
    }.items():
        tab.open(page)
        expect(tab.page.locator("main")).to_contain_text(awaited)
        for width in (360, 500):
            tab.page.set_viewport_size({"width": width, "height": 800})
            assert tab.page.evaluate(MISPLACED) == [], f"{page} at {width} px"

    tab.choose_step("getent")
    expect(tab.button("Undo to before this step")).to_be_in_viewport()
    assert tab.page.evaluate(MISPLACED) == []
