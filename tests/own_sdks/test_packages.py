"""The packages, installed outside the checkout, run the manual's programs. They need mirrors."""

import shutil
import subprocess
import sys

import manual
import pytest
from harness import patience

pytestmark = [pytest.mark.host_only, pytest.mark.long]

TASK = """
import inspect_ai
from inspect_ai.dataset import Sample
from inspect_ai.scorer import match
from inspect_ai.solver import solver

@solver
def commit():
    async def solve(state, generate):
        box = inspect_ai.util.sandbox()
        await box.write_file(f"repository/{state.sample_id}", "")
        status = await box.exec(["git", "status", "--short"], cwd="repository")
        state.output.completion = status.stdout.removeprefix("?? ").replace("\\n", "+")
        return state
    return solve

samples = [Sample(id=name, input="", target=f"{name}+") for name in "abc"]
task = inspect_ai.Task(samples, solver=commit(), scorer=match("exact"), sandbox=sandbox)
(log,) = inspect_ai.eval(task, model="mockllm/model", display="none")
assert log.status == "success", log.error
print([sample.output.completion for sample in log.samples])
"""


@pytest.fixture
def run(tmp_path):
    def run(*command):
        options = {"capture_output": True, "text": True, "timeout": patience(1200)}
        done = subprocess.run(command, cwd=tmp_path, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    return run


@pytest.fixture
def source(run, tmp_path):
    """A git repository with the SDKs as they are now, and nothing that was built."""
    built = shutil.ignore_patterns("node_modules", "dist", "__pycache__")
    shutil.copytree(manual.CHECKOUT / "sdk", tmp_path / "source/sdk", ignore=built)
    for file in manual.CHECKOUT.glob("package*.json"):
        shutil.copy(file, tmp_path / "source")
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.com")
    for arguments in (("init",), ("add", "."), (*identity, "commit", "--message", "SDKs")):
        run("git", "-C", "source", *arguments)
    return tmp_path / "source"


@pytest.mark.parametrize("form", ["wheel", "git"])
def test_python(form, run, source, tmp_path, api):
    run(sys.executable, "-m", "venv", "venv")
    if form == "wheel":
        run("venv/bin/pip", "wheel", "--no-deps", source / "sdk/python")
        run("venv/bin/pip", "install", *tmp_path.glob("*.whl"))
    else:
        run("venv/bin/pip", "install", f"git+file://{source}#subdirectory=sdk/python")
    assert run("venv/bin/python", "-c", manual.example("README.md", "from warren").text) == "one"
    assert (api.sandboxes(), api.items("/v1/checkpoints")) == ([], [])


@pytest.mark.parametrize("form", ["tarball", "git"])
def test_typescript(form, run, source, tmp_path, api):
    (tmp_path / "package.json").write_text('{"type": "module"}')
    if form == "tarball":
        run("npm", "install", "--prefix", source)
        run("npm", "install", run("npm", "pack", "--silent", source))
    else:
        run("npm", "install", f"git+file://{source}")
    run("npm", "install", "typescript@5", "@types/node@20")
    (tmp_path / "main.ts").write_text(manual.example("README.md", "import {").text)
    run("npx", "tsc", "--strict", "--module", "nodenext", "--target", "es2022", "main.ts")
    assert run("node", "main.js") == "one"
    assert (api.sandboxes(), api.items("/v1/checkpoints")) == ([], [])


def test_each_of_inspects_samples_starts_from_the_set_up_sandbox(run, source, api):
    run(sys.executable, "-m", "venv", "venv")
    run("venv/bin/pip", "install", "--no-compile", f"{source}/sdk/python[inspect]")
    program = manual.example("docs/sdks.md", "from warren.inspect").text + TASK
    assert run("venv/bin/python", "-c", program) == "['a+', 'b+', 'c+']"
    assert api.sandboxes() == []
