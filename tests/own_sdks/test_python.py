"""The Python SDK. Its synchronous half is generated from the other, so most tests use only that."""

import asyncio
import hashlib
import io
import os
import signal
import subprocess
import sys
import tarfile
from datetime import datetime
from pathlib import Path, PureWindowsPath

import manual
import pytest
from harness import BINARY, MEMORY_MIB, MIB, wait_until

warren = pytest.importorskip("warren")
anyio = pytest.importorskip("anyio")
errors = warren.errors
pytestmark = pytest.mark.host_only


@pytest.fixture
def box():
    with warren.Sandbox.create(memory_mib=MEMORY_MIB) as box:
        yield box


def test_the_generated_files_are_those_of_this_server(api):
    generate = [sys.executable, manual.CHECKOUT / "sdk/generate", "--check", api.url]
    done = subprocess.run(generate, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_write_takes_text_and_buffers_and_refuses_what_would_empty_the_file(box):
    for content in io.StringIO("é"), bytearray("é".encode()), ["é"]:
        box.files.write("file", content)
        assert box.files.read_text("file") == "é"
    with pytest.raises(errors.PreconditionFailed):
        box.files.write("file", "", if_sha256="0" * 64)
    for wrong in None, 7, [7]:
        with pytest.raises(TypeError):
            box.files.write("file", wrong)
    assert box.files.read_text("file") == "é"


def test_paths_may_be_objects_and_a_closed_sandbox_says_so():
    folder = Path("folder")
    with warren.Sandbox.create(memory_mib=MEMORY_MIB) as box:
        box.files.mkdir(folder)
        box.files.write(PureWindowsPath("folder", "old"), "text")
        box.files.move(folder / "old", folder / "new")
        assert box.run(["cat", Path("new")], cwd="/home/user" / folder).stdout == "text"
    with pytest.raises(errors.WarrenError, match="inside its `with` block"):
        box.run("true")


def test_a_retry_time_that_would_never_run_out_is_refused():
    with pytest.raises(ValueError, match="retry_s must be 0 or more"):
        warren.Client(retry_s=float("nan"))


def test_commands_take_input_stream_output_and_fail_clearly(box):
    chunks = []
    split = r"printf '\342\202'; sleep 0.3; printf '\254'; echo no >&2; exit 3"
    result = box.run(split, on_output=chunks.append)
    assert (result.stdout, result.exit_code) == ("€", 3)
    assert "".join(it.text for it in chunks if it.stream == "stdout") == "€"
    with pytest.raises(errors.CommandFailed, match="exited with 3: no"):
        result.check()

    assert box.run(["echo", "$A;"], env={"A": "1"}).stdout == "$A;\n"
    assert box.run("sleep 60", timeout_s=0.2).timed_out
    large = box.run("cat", stdin=b"x" * 5 * MIB, kept_bytes=4 * MIB + 1)
    assert (len(large.stdout), large.truncated) == (4 * MIB + 1, True)
    assert box.run("true", stdin=b"x" * 3 * MIB).ok

    with pytest.raises(ZeroDivisionError):
        box.run("echo ready; sleep 600", on_output=lambda _: 1 / 0)
    wait_until(lambda: box.commands()[-1].get("exit"), "the command is killed")


@pytest.mark.extra
def test_files_history_and_typed_errors(box):
    name = "a b/#?&=%41 é"
    assert box.files.write(name, io.BytesIO(b"one"), mode=0o600)["mode"] == 0o600
    before = box.checkpoint()
    step = box.run(["rm", "--", name]).step
    assert box.diff(step=step)["removed"] == [f"/home/user/{name}"]
    assert b"-one" in box.patch(since=before, path="/home/user")
    with pytest.raises(errors.FileNotFound) as caught:
        box.files.read(name)
    assert (caught.value.code, caught.value.status) == ("file_not_found", 404)
    assert box.files.at(before).read_text(name) == "one"
    assert box.undo()["undone"] == [step]

    box.files.extract("copy", box.files.archive("a b"))
    box.files.move("copy", "moved")
    with tarfile.open(fileobj=io.BytesIO(b"".join(box.files.archive("moved")))) as archive:
        assert any(it.endswith("#?&=%41 é") for it in archive.getnames())
    box.files.remove("moved", recursive=True)
    assert "moved" not in [it["name"] for it in box.files.list()]

    box.update(auto_resume=False)
    box.pause()
    with pytest.raises(errors.SandboxPaused):
        box.run("true")
    with pytest.raises(ValueError):
        box.command("..")
    with pytest.raises(errors.SandboxNotFound):
        warren.Sandbox.get(f"{box.id}/network")


@pytest.mark.extra
def test_a_block_cleans_up_all_but_what_is_kept_or_named(api):
    with pytest.raises(KeyError), warren.Sandbox.create(memory_mib=MEMORY_MIB) as box:
        box.checkpoint()
        named = box.checkpoint(name="loaded")
        box.fork()[0].checkpoint()
        raise KeyError
    assert api.sandboxes() == []
    assert [it["id"] for it in api.items("/v1/checkpoints")] == [named]

    with warren.Sandbox.create(checkpoint="loaded") as box:
        kept = box.fork(name="kept")[0].keep()
    with warren.Sandbox.get("kept"):
        assert kept.run("true").ok
    assert [it.id for it in api.sandboxes()] == [kept.id]


def test_a_lost_reply_repeats_nothing(api, lossy):
    with warren.Sandbox.create(memory_mib=MEMORY_MIB) as box:
        assert len(api.sandboxes()) == 1
        assert box.run("echo ran >>log; cat log").stdout == "ran\n"
        assert len(box.commands()) == 1
        with pytest.raises(errors.Unreachable):
            box.files.write("log", "new", if_sha256=hashlib.sha256(b"ran\n").hexdigest())
        assert box.files.read_text("log") == "new"
    assert (lossy, api.sandboxes()) == ([], [])


@pytest.mark.one_machine("restarts the server")
def test_output_goes_on_after_a_restart_and_ends_at_a_rollback(server, box):
    before = box.checkpoint()
    command = box.start("echo one; read _; echo two; sleep 600", open_stdin=True)
    output = command.output()
    assert next(output).text == "one\n"
    server.stop(signal.SIGQUIT)
    server.launch()
    command.send("\n")
    assert next(output).text == "two\n"
    box.rollback(before)
    with pytest.raises(errors.Interrupted, match="rolled back"):
        next(output)


@pytest.mark.extra
def test_a_client_reaches_the_rest_of_the_api(api):
    with warren.Client() as client:
        client.volumes.create("data", size_mib=64)
        client.volumes.files("data").write("in", "shared")
        client.secrets.set("token", value="hidden")
        assert client.secrets.restrict("token", ["a.example.com"])["hosts"] == ["a.example.com"]
        box = warren.Sandbox.create(
            client=client,
            memory_mib=MEMORY_MIB,
            metadata={"a b": "c&d"},
            volumes=[{"name": "data", "path": "/data"}],
        )
        assert box.files.read("/data/in") == b"shared"
        assert [it.id for it in client.sandboxes(metadata={"a b": "c&d"})] == [box.id]

        box.network.set(ask=["held.invalid"])
        asking = box.start(["curl", "--fail", "http://held.invalid/"])
        (approval,) = wait_until(client.approvals.list, "the request is held")
        client.approvals.decide(approval["id"], "deny")
        assert not asking.wait().ok
        wait_until(lambda: "approval_denied" in [it["reason"] for it in box.network.log()], "a log")
        assert box.ports.expose(8000) == box.ports.list()[0]
        box.ports.unexpose(8000)

        events = []
        client.templates.build(name="app", dockerfile="FROM base\nENV A=1", on_event=events.append)
        assert "ENV" in str(events) and client.templates.tag("app:v1", "app")["name"] == "app:v1"
        assert "sandbox.created" in [it["type"] for it in client.events(sandbox=box.id)]
        assert client.usage(datetime(2001, 1, 1), datetime(2001, 1, 2))["sandboxes"] == 0
        assert client.storage()["used_bytes"] > 0

        key = client.keys.create(role="viewer")
        with warren.Client(key=key["key"]) as viewer, pytest.raises(errors.Forbidden):
            viewer.secrets.delete("token")


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_cancelled_task_kills_its_command_and_deletes_its_sandbox(api, backend):
    async def main():
        with anyio.CancelScope() as outer:
            async with await warren.AsyncSandbox.create(memory_mib=MEMORY_MIB) as box:
                await box.files.write("in", io.BytesIO(b"one"))
                assert (await box.run("cat in -", stdin=b" two")).stdout == "one two"
                with anyio.CancelScope() as inner:
                    await box.run("echo ready; sleep 600", on_output=lambda _: inner.cancel())
                killed = box.command((await box.commands())[-1]["id"])
                assert (await killed.wait()).exit_code == 137
                outer.cancel()
                await anyio.sleep_forever()

    anyio.run(main, backend=backend)
    assert api.sandboxes() == []


@pytest.mark.parametrize("path", ["/sandboxes", "/fork", "/commands"])
def test_what_a_cancelled_request_began_is_undone(api, path):
    async def main():
        async def cancel(response):
            if response.request.url.path.endswith(path) and not cancelled:
                cancelled.append(task.cancel())
                await asyncio.sleep(0)

        task, cancelled = asyncio.current_task(), []
        async with warren.AsyncClient() as client:
            client.transport.http.event_hooks["response"] = [cancel]
            box = await warren.AsyncSandbox.create(client=client, memory_mib=MEMORY_MIB)
            await (box.fork() if path == "/fork" else box.run("sleep 600"))

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(main())
    assert len(api.sandboxes()) == (path != "/sandboxes")
    if path == "/commands":
        (command,) = api.items(f"{api.sandboxes()[0].path}/commands")
        assert api.sandboxes()[0].command(command["id"]).output().last.data["exit_code"] == 137


def test_an_admin_acts_in_the_project_that_the_environment_names(server, api, monkeypatch):
    monkeypatch.setenv("WARREN_PROJECT", api.project)
    with warren.Client(key=server.admin.key) as client:
        client.volumes.create("there", size_mib=64)
    assert [it["name"] for it in api.items("/v1/volumes")] == ["there"]


@pytest.mark.one_machine("has a local server")
def test_without_variables_it_finds_the_local_server_or_says_why_not(api, server, monkeypatch):
    monkeypatch.delenv("WARREN_API_KEY")
    with pytest.raises(errors.Unreachable, match="WARREN_API_KEY"):
        warren.Client()
    monkeypatch.delenv("WARREN_URL")
    monkeypatch.setenv("WARREN_DATA_DIR", str(server.data_dir))
    with monkeypatch.context() as without, pytest.raises(errors.Unreachable, match="PATH"):
        without.setenv("PATH", "/nowhere")
        warren.Client()
    monkeypatch.setenv("PATH", f"{BINARY.parent}{os.pathsep}{os.environ['PATH']}")
    with warren.Client() as client:
        assert client.projects.get(api.project)["id"] == api.project
