"""`cargo install` gives a `warren` that needs nothing from the checkout."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from harness import patience

CHECKOUT = Path(__file__).parents[1]

pytestmark = [
    pytest.mark.host_only,
    pytest.mark.timeout(patience(3600)),
    pytest.mark.skipif(
        os.environ.get("WARREN_TEST_INSTALL") != "1",
        reason="takes a release build; set WARREN_TEST_INSTALL=1 to run it",
    ),
]


@pytest.fixture(scope="module")
def installed():
    """The program, built from the last commit. The sources and build files are gone."""
    with tempfile.TemporaryDirectory(prefix="warren-install-") as name:
        folder = Path(name)
        clone, target, cargo_home = folder / "clone", folder / "target", folder / "cargo-home"
        environment = os.environ | {"CARGO_TARGET_DIR": str(target)}

        def run(*command, **variables):
            subprocess.run(command, cwd=folder, env=environment | variables, check=True)

        # The tests run as root, and the checkout may be somebody else's.
        trust = folder / "gitconfig"
        trust.write_text("[safe]\ndirectory = *\n")
        run("git", "clone", "--quiet", CHECKOUT, clone, GIT_CONFIG_GLOBAL=str(trust))

        # Cargo keeps a checkout of its own under its home, so that must go too. The registry's
        # settings and downloads are shared with the real one.
        cargo_home.mkdir()
        real_home = Path(os.environ.get("CARGO_HOME", Path.home() / ".cargo"))
        for shared in "config.toml", "config", "registry":
            if (real_home / shared).exists():
                (cargo_home / shared).symlink_to(real_home / shared)
        cargo = shutil.which("cargo") or real_home / "bin/cargo"
        install = ("install", "--locked", "--git", clone.as_uri(), "--root", folder, "warren")
        run(cargo, *install, CARGO_HOME=str(cargo_home))

        for source in clone, target, cargo_home:
            shutil.rmtree(source)
        yield folder / "bin/warren"


def test_an_installed_warren_sets_up_and_runs_a_command(installed, new_server):
    server = new_server()
    # The harness's prefix marks the processes that it must clean up after.
    warren = [*server.command_line()[:-1], installed]
    options = {"env": server.environment(), "cwd": server.home, "stdin": subprocess.DEVNULL}
    command = ("run", "--", "python3", "-c", "print(6 * 7)")
    assert subprocess.check_output([*warren, *command], **options) == b"42\n"
    subprocess.run([*warren, "down"], check=True, **options)
