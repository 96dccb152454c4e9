"""What the server sends a browser. This needs none."""

from pathlib import Path

import pytest

CONSOLE = Path(__file__).parents[2] / "console"
POLICY = "content-security-policy"

pytestmark = pytest.mark.host_only


def test_every_file_is_built_in_and_served_without_a_key_under_a_strict_policy(server):
    wanted = [*CONSOLE.glob("*/**/*"), *CONSOLE.glob("*.js"), *CONSOLE.glob("*.svg")]
    files = {
        f"/console/{file.relative_to(CONSOLE)}": file
        for file in wanted
        if file.is_file() and file.suffix != ".ts" and "node_modules" not in file.parts
    }
    stranger = server.client("none").http
    for path, file in (files | {"/": CONSOLE / "index.html"}).items():
        response = stranger.get(path)
        assert response.content == file.read_bytes(), f"{path} is not embedded in the program"
        policy = dict(it.split(maxsplit=1) for it in response.headers[POLICY].split(";"))
        assert policy.pop("require-trusted-types-for") == "'script'"
        assert policy["default-src"] == policy["frame-ancestors"] == "'none'"
        assert set(policy.values()) == {"'none'", "'self'"}
        assert response.headers["cross-origin-opener-policy"] == "same-origin"
    assert stranger.get("/console/package.json").status_code == 404
