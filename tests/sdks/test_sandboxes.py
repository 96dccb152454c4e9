"""E2B's SDKs, unchanged, against a real server."""

import asyncio
import json
import urllib.request

import httpx
import pytest
from harness import MEMORY_MIB, MIB, patience, wait_until
from harness import Sandbox as NativeSandbox
from network.lab import Guest

from .conftest import both_ways

e2b = pytest.importorskip("e2b")
Sandbox, Template = e2b.Sandbox, e2b.Template

SITE, OTHER = "api.example.com", "other.example.com"


@both_ways
def test_commands_run_with_input_a_user_and_a_timeout(create):
    sandbox = create(envs={"A": "1"})
    result = sandbox.commands.run("echo $A$B $PWD; echo no >&2", envs={"B": "2"}, user="root")
    assert (result.stdout, result.stderr) == ("12 /root\n", "no\n")
    with pytest.raises(e2b.CommandExitException) as failure:
        sandbox.commands.run("exit 3")
    assert failure.value.exit_code == 3
    with pytest.raises(e2b.AuthenticationException, match="nobody-here"):
        sandbox.commands.run("true", user="nobody-here")

    cat = sandbox.commands.run("cat", background=True, stdin=True)
    assert [process.pid for process in sandbox.commands.list()] == [cat.pid]
    cat.send_stdin("fed")
    cat.close_stdin()
    assert cat.wait().stdout == "fed"
    with pytest.raises(e2b.TimeoutException):
        sandbox.commands.run("sleep 1000", timeout=1)
    wait_until(lambda: not sandbox.commands.list(), "the timeout has ended the command")

    doomed = sandbox.commands.run("sleep 1000", background=True)
    assert sandbox.kill() and not sandbox.kill() and not sandbox.is_running()
    with pytest.raises(e2b.TimeoutException, match="killed"):
        doomed.wait()


@both_ways
def test_files_go_in_and_out_with_metadata_and_by_signed_urls(create):
    sandbox, large = create(), bytes(range(256)) * (6 * MIB // 256)
    sandbox.files.write('a/é "x"', "text", metadata={"kind": "note"})
    sandbox.files.write("a/b/plain", large)
    sandbox.files.write("a/b/zipped", large, gzip=True)
    for name in ("plain", "zipped"):
        assert sandbox.files.read(f"a/b/{name}", format="bytes") == large
    listed = sandbox.files.list("a", depth=2)
    assert [entry.name for entry in listed] == ["b", "plain", "zipped", 'é "x"']
    note = listed[-1]
    assert (note.owner, note.permissions, note.metadata) == ("user", "-rw-r--r--", {"kind": "note"})
    odd = [{"path": f"/tmp/{name}", "data": ""} for name in ("back\\slash", "t\tab")]
    assert [saved.path for saved in sandbox.files.write_files(odd)] == [it["path"] for it in odd]
    with pytest.raises(e2b.InvalidArgumentException, match="metadata"):
        sandbox.files.write(note.path, "other", metadata={"kind": "x" * 5000})
    assert sandbox.files.read(note.path) == "text"
    with pytest.raises(e2b.FileNotFoundException):
        sandbox.files.read("missing")

    httpx.post(sandbox.upload_url("signed"), files={"file": b"sent"}).raise_for_status()
    url = sandbox.download_url("signed", use_signature_expiration=600)
    assert urllib.request.urlopen(url).read() == b"sent"
    expired = sandbox.download_url("signed", use_signature_expiration=-60)
    for wrong in (url.replace("signed", "other"), expired, sandbox.upload_url("signed")):
        assert httpx.get(wrong).status_code == 401
    assert httpx.post(url, files={"file": b"no"}).status_code == 401
    for malformed in ("x", "v1_", "v1_AAAA"):
        assert httpx.get(httpx.URL(url).copy_set_param("signature", malformed)).status_code == 401


def test_a_watcher_sees_into_new_folders_and_outlives_a_pause(create):
    sandbox = create()
    watcher = sandbox.files.watch_dir(".", recursive=True)
    sandbox.commands.run("mkdir -p new/deep; echo x >new/deep/file")
    sandbox.pause()
    sandbox.connect()
    seen = {(event.type.name, event.name) for event in watcher.get_new_events()}
    assert seen == {
        *(("CREATE", name) for name in ("new", "new/deep", "new/deep/file")),
        ("WRITE", "new/deep/file"),
    }
    sandbox.files.remove("new/deep/file")
    assert [event.type.name for event in watcher.get_new_events()] == ["REMOVE"]


@both_ways
def test_the_async_sdk_streams_a_terminal_and_a_watch(api):
    async def use():
        sandbox = await e2b.AsyncSandbox.create(memory_mb=MEMORY_MIB)
        screen, changes = bytearray(), asyncio.Queue()
        watch = await sandbox.files.watch_dir(".", changes.put_nowait)
        terminal = await sandbox.pty.create(e2b.PtySize(rows=24, cols=80), on_data=screen.extend)
        await sandbox.pty.resize(terminal.pid, e2b.PtySize(rows=30, cols=99))
        await sandbox.pty.send_stdin(terminal.pid, b"stty size; touch made; exit\n")
        await terminal.wait()
        change = await asyncio.wait_for(changes.get(), patience(20))
        await watch.stop()
        return bytes(screen), change.name

    screen, changed = asyncio.run(use())
    assert b"30 99" in screen and changed == "made"


@both_ways
def test_the_javascript_sdk(node):
    assert node("sandbox.mjs", MEMORY_MIB) == "done"


def test_lists_have_filters_and_pages(create):
    labels = {"a&b": "c=d %20"}
    first, second, _ = create(metadata=labels), create(metadata=labels), create()
    assert first.pause() and not first.pause()

    def ids(order=None, **query):
        pages = Sandbox.list(e2b.SandboxQuery(metadata=labels, **query), limit=1, order=order)
        return [info.sandbox_id for _ in range(3) if pages.has_next for info in pages.next_items()]

    assert ids() == [second.sandbox_id, first.sandbox_id] == ids("asc")[::-1]
    assert ids(state=[e2b.SandboxState.PAUSED]) == [first.sandbox_id]
    assert ids(template="other") == []
    assert second.get_metrics()[0].mem_total > MEMORY_MIB * MIB // 2


@pytest.mark.extra
def test_a_timeout_kills_or_pauses_and_only_auto_resume_wakes(create):
    pausing = {"on_timeout": "pause"}
    killed, paused = create(), create(lifecycle=pausing)
    waking = create(lifecycle={**pausing, "auto_resume": True})
    for sandbox in (killed, paused, waking):
        sandbox.files.write("/dev/shm/memory", "kept")
        sandbox.set_timeout(2)

    def states():
        return [info.state.value for info in Sandbox.list().next_items()]

    wait_until(lambda: states() == ["paused", "paused"], "the timeouts have run out")
    assert not killed.is_running() and not paused.is_running()
    assert waking.files.read("/dev/shm/memory") == "kept"
    assert paused.connect().files.read("/dev/shm/memory") == "kept"


def test_snapshots_and_forks_keep_memory_and_a_name_means_the_newest(create):
    sandbox = create()
    for content in ("old", "new"):
        sandbox.files.write("/dev/shm/memory", content)
        newest = sandbox.create_snapshot(name="saved")
    [fork] = sandbox.fork()
    sandbox.kill()
    for copy in (fork, Sandbox.create("saved")):
        assert copy.files.read("/dev/shm/memory") == "new"
    assert len(Sandbox.list_snapshots().next_items()) == 2
    assert Sandbox.delete_snapshot(newest.snapshot_id)
    assert not Sandbox.delete_snapshot(newest.snapshot_id)


def test_requests_are_steps_which_get_checkpoints_only_once_undo_is_on(create, api):
    sandbox = create()
    native = NativeSandbox(api, sandbox.sandbox_id)
    sandbox.files.write("notes", "one")
    assert native.checkpoints() == []
    native.update(undo=True)
    sandbox.commands.run("echo two >notes")
    steps = [(it["kind"], it["summary"], it["changed"]) for it in native.steps()]
    assert steps == [("file", "~/notes", True), ("command", "echo two >notes", True)]
    native.undo()
    assert sandbox.files.read("notes") == "one"


def test_network_rules_add_a_secret_outside_the_guest(create, internet):
    def reaches(host):
        return sandbox.commands.run(f"curl -sk https://{host}/sdk; true").stdout

    assert e2b.Secret.create("token", "first").name == "token"
    assert e2b.Secret.update("token", "hush-hush").version == 2
    rules = {SITE: [{"transform": {"headers": {"X-Key": "${e2b.secrets.token}"}}}]}
    sandbox = create(network={"allow_out": [SITE], "deny_out": ["0.0.0.0/0"], "rules": rules})
    assert "served" in reaches(SITE) and not reaches(OTHER)
    assert [it.headers["x-key"] for it in internet.journal.requests("/sdk")] == ["hush-hush"]
    assert sandbox.get_info().network["rules"] == rules
    sandbox.update_network({})
    assert "served" in reaches(OTHER)
    sandbox.update_network({"allow_internet_access": False})
    assert not reaches(SITE)


@pytest.mark.parametrize("addressing", ["wildcard"])
@pytest.mark.parametrize("public", [True, False], ids=["public", "private"])
@pytest.mark.extra
def test_ports_are_public_unless_the_sandbox_says_otherwise(create, public):
    sandbox = create(network={} if public else {"allow_public_traffic": False})
    sandbox.commands.run("python3 -m http.server 8000", background=True, timeout=0)
    url = f"https://{sandbox.get_host(8000)}/"
    token = {"E2B-Traffic-Access-Token": sandbox.traffic_access_token}
    wait_until(lambda: httpx.get(url, headers=token).is_success, "the server answers")
    assert httpx.get(url).status_code == (200 if public else 403)
    [fork] = sandbox.fork()
    assert httpx.get(f"https://{fork.get_host(8000)}/", headers=token).is_success == public


@pytest.mark.parametrize("addressing", ["wildcard"])
@pytest.mark.extra
def test_a_mask_replaces_the_host_also_after_a_connect_and_in_a_fork(create, api):
    def host_seen_by(sandbox):
        reply = httpx.get(f"https://{sandbox.get_host(8000)}/")
        return reply.raise_for_status().text.partition("Host: ")[2].split()[0]

    with pytest.raises(e2b.SandboxException, match="maskRequestHost"):
        create(network={"mask_request_host": "example.com/path"})
    assert api.sandboxes() == []

    plain, masked = create(), create(network={"mask_request_host": "example.com:${PORT}"})
    for sandbox in (plain, masked):
        Guest(NativeSandbox(api, sandbox.sandbox_id)).serve(8000)
    assert host_seen_by(plain) == plain.get_host(8000)
    assert masked.get_info().network["mask_request_host"] == "example.com:${PORT}"
    for sandbox in (masked, masked.connect(), *masked.fork()):
        assert host_seen_by(sandbox) == "example.com:8000"


def test_commands_and_terminals_keep_the_path_that_they_are_given(create):
    sandbox = create(envs={"PATH": "/opt/sandbox:/usr/bin"})
    assert "/opt/sandbox:/usr/bin" in sandbox.commands.run("echo $PATH").stdout
    assert (
        "/opt/own:/bin" in sandbox.commands.run("echo $PATH", envs={"PATH": "/opt/own:/bin"}).stdout
    )

    screen = bytearray()
    terminal = sandbox.pty.create(e2b.PtySize(rows=24, cols=80))
    sandbox.pty.send_stdin(terminal.pid, b"echo $PATH; exit\n")
    terminal.wait(on_pty=screen.extend)
    assert b"/opt/sandbox:/usr/bin" in screen


@both_ways
def test_no_sandbox_route_opens_without_that_sandboxs_token(create, api, addressing):
    sandbox, other = create(), create()
    others = {
        "X-Access-Token": other._envd_access_token,
        "E2B-Traffic-Access-Token": other.traffic_access_token,
    }
    routes = ["GET /health", "GET /files?path=/etc/passwd", "POST /process.Process/List"]
    routes += ["POST /execute", "GET /contexts", "POST /contexts", "DELETE /contexts/python"]
    for port in (49983, 49999):
        base = api.url if addressing == "plain" else f"https://{sandbox.get_host(port)}"
        for route in routes:
            method, path = route.split()
            for offered in ({}, {"X-API-Key": api.key}, *(dict([it]) for it in others.items())):
                headers = {"E2b-Sandbox-Id": sandbox.sandbox_id, **offered}
                assert api.http.request(method, base + path, headers=headers).status_code == 401


def test_what_is_not_offered_is_refused_by_name(create, api):
    identity = {"tokens": {"a": {"audience": "example.com", "token_type": "JWT-SVID"}}}
    for name, attempt in {
        "iam": lambda: create(iam=identity),
        "mcp-gateway": lambda: Sandbox.create("mcp-gateway"),
        "dnsServers": lambda: create(network={"dns_servers": ["192.0.2.1"]}),
    }.items():
        with pytest.raises(Exception, match=f"does not support.*{name}"):
            attempt()
    assert api.sandboxes() == []


@pytest.mark.extra
def test_a_template_is_built_with_files_tags_and_a_start_command(api, tmp_path):
    (tmp_path / "src").mkdir()
    (tmp_path / "src/page").write_text("copied")
    template = (
        Template(file_context_path=tmp_path)
        .from_template("base")
        .set_envs({"QUOTED": 'a "b" \\ $PATH'})
        .copy("src", "/srv/app")
        .set_workdir("/srv/app")
        .run_cmd("echo ran as $(id -un) | tee /srv/app/log")
        .set_start_cmd("touch /dev/shm/started; sleep 1000", e2b.wait_for_file("/dev/shm/started"))
    )
    size, log = {"cpu_count": 1, "memory_mb": MEMORY_MIB}, []
    built = Template.build(template, "app", tags=["v1"], on_build_logs=log.append, **size)
    assert "ran as user" in [entry.message for entry in log]
    assert Template.exists("app") and not Template.exists("other")
    assert sorted(tag.tag for tag in Template.get_tags("app")) == ["default", "v1"]

    sandbox = Sandbox.create("app:v1")
    assert sandbox.files.exists("/dev/shm/started")
    with pytest.raises(e2b.SandboxException, match="names a template"):
        sandbox.create_snapshot(name="app")
    seen = sandbox.commands.run('cat /srv/app/page; echo " $QUOTED"').stdout
    assert seen.startswith('copied a "b" \\ /')
    assert sandbox.files.write("relative", "").path == "/home/user/relative"
    assert [entry.path for entry in sandbox.files.list("")] == ["/srv/app/log", "/srv/app/page"]
    for build_id in built.build_id, Template.get_tags("app")[0].build_id:
        assert Sandbox.create(f"app:{build_id}").files.exists("/srv/app/page")
    with pytest.raises(e2b.SandboxException, match="404"):
        Sandbox.create(f"other:{built.build_id}")
    with pytest.raises(e2b.BuildException, match="no template"):
        Template.build(Template().from_template("missing"), "app", **size)


def test_templates_and_logs_are_listed_as_e2bs_command_line_reads_them(api, create):
    def get(path, **query):
        return api.request("GET", path, params=query, headers={"X-API-Key": api.key}).json()

    assert [(it["templateID"], it["aliases"]) for it in get("/templates")] == [("base", ["base"])]
    sandbox = create()
    sandbox.pause()
    path = f"/sandboxes/{sandbox.sandbox_id}/logs"
    lines = [json.loads(it["line"]) for it in get(path)["logs"]]
    assert (lines[0]["message"], lines[-1]["message"]) == ("sandbox.created", "sandbox.paused")
    assert get(path, start=1 << 50)["logs"] == []


@pytest.mark.extra
def test_set_user_makes_its_user(api):
    template = Template().from_template("base").set_user("alice").run_cmd("sudo touch /made")
    Template.build(template, "own-user", memory_mb=MEMORY_MIB)
    assert api.create(template="own-user").sh("test -e /made; whoami") == "alice"
