"""Screenshots, from a stand-in for the desktop. stacks/test_desktop.py has the real one."""

import pytest
from harness import refused

PNG = b"\x89PNG\r\n\x1a\n"


def stand_in(sandbox, script):
    sandbox.write(
        "/usr/local/bin/warren-screenshot", f"#!/bin/sh\n{script}", mode="755", user="root"
    )


@pytest.mark.smoke
@pytest.mark.extra
def test_a_screenshot_is_an_image_of_bounded_size_and_no_step(api, sandbox):
    path = f"{sandbox.path}/screen"
    with refused("invalid_request") as refusal:
        api.request("GET", path)
    assert "`desktop`" in refusal.value.detail

    stand_in(sandbox, r"printf '\211PNG\r\n\032\n%s' $1")
    steps = len(sandbox.steps())
    reply = api.request("GET", path)
    assert (reply.content, reply.headers["content-type"]) == (PNG + b"png", "image/png")
    assert reply.headers["x-content-type-options"] == "nosniff"
    assert len(sandbox.steps()) == steps
    with refused("guest_error"):
        api.request("GET", path, params={"format": "jpeg"})
    with refused("invalid_request"):
        api.request("GET", path, params={"format": "html"})

    for script, cause in [
        ("echo '<script>'", "not a png"),
        (r"printf '\211PNG'; head -c 33M /dev/zero", "up to"),
        ("echo no display >&2; exit 1", "no display"),
    ]:
        stand_in(sandbox, script)
        with refused("guest_error") as refusal:
            api.request("GET", path)
        assert cause in refusal.value.detail
