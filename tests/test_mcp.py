"""MCP, through the official client. sdks/test_interpreter.py has `run_code`."""

import base64
import json
import re
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from harness import MEMORY_MIB, MIB, Sandbox, wait_until

mcp = pytest.importorskip("mcp")

from harness.mcp_client import TRANSPORTS, connect  # noqa: E402

pytestmark = pytest.mark.host_only

SMALL = {"template": "base", "memory_mib": MEMORY_MIB}
TEXT_BYTES = 16 << 10
PNG = b"\x89PNG\r\n\x1a\n"
JOB = "cmd_" + "0" * 20
# With what each needs beside the sandbox.
ABOUT_A_SANDBOX = {
    "run_command": {"command": "true"},
    "run_code": {"code": "1"},
    "screenshot": {},
    "read_file": {"path": "/etc/hosts"},
    "write_file": {"path": "file", "content": ""},
    "edit_file": {"path": "file", "old": "a", "new": "b"},
    "expose_port": {"port": 8000},
    "list_checkpoints": {},
    "list_files": {},
    "checkpoint": {},
    "rollback": {"checkpoint": "saved"},
    "fork": {},
    "pause_sandbox": {},
    "delete_sandbox": {},
    "start_job": {"command": "true"},
    "list_jobs": {},
    "job_output": {"job": JOB},
    "kill_job": {"job": JOB},
    "list_steps": {},
    "show_patch": {},
    "undo": {},
    "promote": {"from": "box"},
}
LIST_TOOLS = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}
ACCEPT = {"Accept": "application/json, text/event-stream"}


@pytest.fixture(scope="module", params=TRANSPORTS)
def transport(request):
    return request.param


@pytest.fixture(scope="module")
def box(server):
    """Handed over to the tools by its label, and shared by the tests that leave it usable."""
    api = server.new_project()
    yield api.create(name="box", metadata={"mcp": "default"})
    api.delete_everything()


@pytest.fixture(scope="module")
def tools(box, transport):
    with connect(box.api, transport, **SMALL) as tools:
        yield tools


def output(tools, sandbox, command):
    status, stdout, _ = tools.texts("run_command", sandbox=sandbox, command=command)
    assert status == "exit code 0"
    return stdout.removeprefix("stdout:\n")


def test_a_client_runs_code_checkpoints_breaks_something_and_rolls_back(api, transport):
    with connect(api, transport, **SMALL) as tools:
        made = tools.json("create_sandbox", name="work")
        tools.texts("write_file", sandbox="work", path="app/main.py", content="print(6 * 7)")
        assert output(tools, "work", "python3 -S app/main.py") == "42\n"
        tools.json("checkpoint", sandbox="work", name="good")

        broken = tools.texts("run_command", sandbox="work", command="rm -r app; ls app")
        assert broken[0] == "exit code 2" and broken[1].startswith("stderr:\nls: ")
        assert '["good"]' in tools.error("rollback", sandbox="work", checkpoint="god")
        undo = tools.json("rollback", sandbox="work", checkpoint="good")["undo_checkpoint"]
        assert tools.texts("list_files", sandbox="work", path="app") == ['file "main.py" 12']

        [copy] = tools.json("fork", sandbox="work", checkpoint=undo)["sandboxes"]
        assert "file_not_found" in tools.error("read_file", sandbox=copy["id"], path="app/main.py")
        assert tools.json("pause_sandbox", sandbox="work")["state"] == "paused"
        assert tools.texts("read_file", sandbox="work", path="app/main.py") == ["print(6 * 7)"]

        listed = [it["id"] for it in tools.json("list_sandboxes")["sandboxes"]]
        assert listed == [copy["id"], made["id"]]
        for sandbox in listed:
            tools.json("delete_sandbox", sandbox=sandbox)
    assert (api.sandboxes(), api.items("/v1/checkpoints")) == ([], [])


def test_the_tools_are_described_also_to_a_client_that_shakes_hands(api, transport):
    with connect(api, transport, mode="legacy", allow="api.example.com") as tools:
        assert "can reach only: api.example.com" in tools.client.instructions
        listed = {tool.name: tool for tool in tools.listed()}
        assert tools.json("list_sandboxes")["sandboxes"] == []
    assert listed.keys() == {"create_sandbox", "list_sandboxes", *ABOUT_A_SANDBOX} - {"screenshot"}
    for tool in listed.values():
        arguments = tool.input_schema["properties"].values()
        assert tool.description and all(argument["description"] for argument in arguments)
    reading = {name for name, tool in listed.items() if tool.annotations.read_only_hint}
    lists = {name for name in listed if name.startswith("list_")}
    assert reading == lists | {"read_file", "job_output", "show_patch"}


@pytest.mark.extra
def test_a_model_sees_what_its_steps_did_undoes_one_and_keeps_a_fork(api):
    with connect(api, "http", **SMALL) as tools:
        box = {"sandbox": tools.json("create_sandbox")["id"]}
        wrote = tools.texts("write_file", **box, path="app/main.py", content="print(6 * 7)\n")
        broke = tools.texts("run_command", **box, command="sed -i s/7/8/ app/main.py; echo done")
        assert (wrote[-1], broke[-1]) == ("This was step 1.", "This was step 2.")
        assert output(tools, box["sandbox"], "python3 -S app/main.py") == "48\n"

        steps = tools.json("list_steps", **box)["steps"]
        assert [(it["step"], it["changed"]) for it in steps] == [(3, False), (2, True), (1, True)]
        assert steps[1]["summary"] == "sed -i s/7/8/ app/main.py; echo done"
        assert tools.texts("list_steps", **box, step=2)[1] == "output:\ndone\n"
        [patch] = tools.texts("show_patch", **box, step=2, path="app")
        assert patch.endswith("-print(6 * 7)\n+print(6 * 8)\n")
        assert tools.json("undo", **box)["undone"] == [2, 3]
        assert tools.texts("read_file", **box, path="app/main.py") == ["print(6 * 7)\n"]

        [fork] = tools.json("fork", **box)["sandboxes"]
        tools.texts("write_file", sandbox=fork["id"], path="app/main.py", content="better")
        assert tools.json("promote", **box, **{"from": fork["id"]})["id"] == box["sandbox"]
        assert tools.texts("read_file", **box, path="app/main.py") == ["better"]


def test_a_job_is_started_followed_listed_and_killed(tools):
    box = {"sandbox": "box"}
    job = box | tools.json("start_job", **box, command="echo first; sleep 1000")
    wait_until(lambda: len(tools.texts("job_output", **job)) > 1, "the job has written")
    state, stdout = tools.texts("job_output", **job)
    assert (json.loads(state), stdout) == (
        {"state": "running", "next_offset": 6},
        "stdout:\nfirst\n",
    )
    listed = {"job": job["job"], "command": "echo first; sleep 1000", "state": "running"}
    assert tools.json("list_jobs", **box)["jobs"][0] == listed
    tools.json("kill_job", **job)
    [ended] = tools.texts("job_output", **job, offset=6, wait_s=60)
    assert "killed" in json.loads(ended)["state"]


def test_no_tool_gives_a_model_more_network_than_the_operator_did(api, transport):
    settings = {"allow": "*.example.org", "deny": "admin.example.org", "label": "a&b"}
    policy = {
        "allow": ["*.example.org", "api.example.com"],
        "deny": ["admin.example.org"],
        "passthrough": [],
        "inject": [{"host": "api.example.com", "value": "Bearer ${secret:a-1}", "env": "A_1"}],
    }
    with connect(api, transport, **settings, secret="a-1@api.example.com", **SMALL) as tools:
        ours = Sandbox(api, tools.json("create_sandbox")["id"])
        assert ours.info()["network"] == policy
        wide = {"allow": ["*"]}
        assert "`network`" in tools.error("create_sandbox", network=wide)
        assert "`network`" in tools.error("fork", sandbox=ours.id, network=wide)

        # A copy is as narrow as its parent has been made.
        narrow = policy | {"allow": ["api.example.com"]}
        api.request("PUT", f"{ours.path}/network", json=narrow)
        other = Sandbox(api, tools.json("fork", sandbox=ours.id)["sandboxes"][0]["id"])
        assert other.info()["network"] == narrow

        def assert_out_of_reach(why):
            for tool, arguments in ABOUT_A_SANDBOX.items():
                assert why in tools.error(tool, sandbox=other.id, **arguments), tool
            assert [it["id"] for it in tools.json("list_sandboxes")["sandboxes"]] == [ours.id]

        api.request("PUT", f"{other.path}/network", json=policy | wide)
        saved = other.checkpoint(name="saved", memory=False)["id"]
        assert_out_of_reach("wider network policy")
        assert "`checkpoint`" in tools.error("create_sandbox", checkpoint=saved)
        for tool in ("rollback", "fork"):
            assert "checkpoint_not_found" in tools.error(tool, sandbox=ours.id, checkpoint=saved)

        api.request("PUT", f"{other.path}/network", json=policy)
        other.update(metadata={"mcp": "default"})
        assert_out_of_reach("not made for these tools")
        assert other.info()["state"] == "running" and len(api.sandboxes()) == 2


def test_long_output_keeps_both_ends_and_says_what_was_cut(tools):
    stdout = output(tools, "box", "seq 20000")
    whole = "".join(f"{number}\n" for number in range(1, 20001))
    note = f"[… {len(whole) - TEXT_BYTES} of {len(whole)} bytes cut here …]"
    assert stdout == whole[: TEXT_BYTES // 2] + note + whole[-TEXT_BYTES // 2 :]

    status = tools.texts("run_command", sandbox="box", command="sleep 1000", timeout_s=1)[0]
    assert "killed after 1 s" in status


@pytest.mark.long
def test_output_that_the_api_cut_does_not_pass_for_the_end(box):
    with connect(box.api, "http") as tools:
        flood = "head -c 9M /dev/zero | tr '\\0' x"
        _, stdout, note, _ = tools.texts("run_command", sandbox="box", command=flood)
    assert len(stdout) < TEXT_BYTES + 100 and "true end is not shown" in note


def test_a_long_file_and_a_long_folder_come_in_parts_that_add_up(tools, box):
    text, path = "☕" * 12_000, 'a&b=c?#%41+ "é"'
    tools.texts("write_file", sandbox="box", path=path, content=text)
    assert box.read(path) == text.encode()
    parts, offset = [], 0
    while offset is not None:
        part, *note = tools.texts("read_file", sandbox="box", path=path, offset=offset)
        assert len(part.encode()) <= TEXT_BYTES
        parts.append(part)
        offset = int(re.search(r"of 36000\..* offset (\d+)", note[0])[1]) if note else None
    assert len(parts) == 3 and "".join(parts) == text
    assert tools.texts("read_file", sandbox="box", path="/proc/sys/kernel/ostype", offset=2) == [
        "nux\n"
    ]

    output(tools, "box", r"mkdir -p many; cd many; touch {100..219} $'z\nfile'; echo")
    first, note = tools.texts("list_files", sandbox="box", path="many")
    cursor = json.loads(re.search(r'cursor (".*")', note)[1])
    [rest] = tools.texts("list_files", sandbox="box", path="many", cursor=cursor)
    names = [*range(100, 220), r"z\nfile"]
    assert f"{first}\n{rest}".splitlines() == [f'file "{name}" 0' for name in names]


def test_an_image_file_comes_as_an_image_unless_it_is_too_large(tools, box):
    chart = PNG + bytes(range(256)) * 100 + b"IEND\xaeB`\x82"
    in_lines, data = base64.encodebytes(chart).decode(), base64.b64encode(chart).decode()
    tools.texts("write_file", sandbox="box", path="chart", content=in_lines, base64=True)
    [image] = tools.blocks("read_file", sandbox="box", path="chart")
    assert (image.mime_type, image.data) == ("image/png", data)
    box.run("truncate", "--size=1G", "chart")
    assert "make a smaller one" in tools.error("read_file", sandbox="box", path="chart")


def test_a_template_is_offered_only_the_tools_that_may_work_in_it(api):
    for template, special in {
        "base": set(),
        "desktop": {"screenshot"},
        "own": {"run_code", "screenshot"},
    }.items():
        with connect(api, "http", template=template) as tools:
            assert {tool.name for tool in tools.listed()} & {"run_code", "screenshot"} == special


def test_an_edit_changes_one_piece_and_keeps_line_ends_and_the_mode(tools, box):
    box.write("edited", "\ufeffone\r\ntwo\r\ntwo\r\n".encode(), mode="755")
    file = {"sandbox": "box", "path": "edited"}
    for old, cause in {"two": "2 times", "three": "not in the file", "": "empty"}.items():
        assert cause in tools.error("edit_file", **file, old=old, new="x")
    tools.texts("edit_file", **file, old="one\ntwo", new="1\n2")
    assert box.read("edited").decode() == "\ufeff1\r\n2\r\ntwo\r\n"
    assert tools.texts("edit_file", **file, old="\n", new="", all=True)[0] == "Replaced 3."
    assert box.stat("edited")["mode"] == 0o755

    def strike(server, letter):
        server.texts("edit_file", **file, old=letter, new="-")

    box.write("edited", b"abcdefgh")
    with connect(box.api, "stdio") as another_process, ThreadPoolExecutor() as threads:
        list(threads.map(strike, [tools, another_process] * 4, "abcdefgh"))
    assert box.read("edited") == b"-" * 8


def test_checkpoints_are_listed_and_a_port_is_private_unless_it_was_public(tools, box, transport):
    tools.json("checkpoint", sandbox="box", name=transport)
    assert tools.json("list_checkpoints", sandbox="box")["checkpoints"][0]["name"] == transport
    box.api.post(f"{box.path}/ports", port=8101, public=True)
    urls = [tools.json("expose_port", sandbox="box", port=port)["url"] for port in (8100, 8101)]
    exposed = {it["url"]: it["public"] for it in box.api.items(f"{box.path}/ports")}
    assert exposed == dict(zip(urls, (False, True), strict=True))


def test_bad_input_is_a_tool_error_that_names_its_cause(tools):
    for tool, arguments, named in [
        ("run_command", {}, "`command`"),
        ("run_command", {"command": ["ls"]}, "`command`"),
        ("run_command", {"command": "a\0b"}, "`command`"),
        ("run_command", {"command": "true", "timeout_s": 601}, "1 to 600"),
        ("run_command", {"command": "true", "x" * MIB: 1}, "bytes cut"),
        ("run_code", {"code": "1"}, "no code interpreter"),
        ("screenshot", {}, "no screen"),
        ("read_file", {"path": ""}, "`path`"),
        ("read_file", {"path": "missing"}, "list_files"),
        ("read_file", {"path": "/bin/sh"}, "not text"),
        ("read_file", {"path": "/etc/hosts", "offset": -1}, "`offset`"),
        ("read_file", {"path": "/etc/hosts", "offset": 2**64 - 1}, "range_not_satisfiable"),
        ("write_file", {"path": "a", "content": "!", "base64": True}, "not base64"),
        ("checkpoint", {"name": "a b"}, "`name`"),
        ("fork", {"count": 11}, "1 to 10"),
        ("job_output", {"job": "../files"}, "`job`"),
        ("undo", {"before": 10**6}, "step_not_found"),
        *(
            ("list_files", {"sandbox": name}, "list_sandboxes")
            for name in ("missing", "", "..", "box/network", "box?x")
        ),
    ]:
        error = tools.error(tool, **{"sandbox": "box"} | arguments)
        assert named in error and len(error) < TEXT_BYTES, (tool, error)
    with pytest.raises(mcp.MCPError, match="no tool"):
        tools.result("set_network")


def test_http_needs_a_key_and_no_session_and_serves_no_web_page(server, box):
    def post(headers=None, **options):
        return box.api.http.post("/mcp", headers=ACCEPT | (headers or {}), **options)

    plain = post({"Host": "warren.example.com"}, json=LIST_TOOLS)
    assert plain.json()["result"]["tools"] and "mcp-session-id" not in plain.headers
    assert box.api.http.get("/mcp", headers=ACCEPT).status_code == 405
    assert post({"Authorization": "Bearer e2b_00"}, json=LIST_TOOLS).status_code == 401
    assert httpx.post(f"{server.url}/mcp", json=LIST_TOOLS, trust_env=False).status_code == 401
    assert post(json={"padding": "x" * 8 * MIB}).status_code == 413

    page = f"8000-{box.id}.localhost"
    for origin in (f"http://{page}", server.url, "null"):
        refusal = post({"Origin": origin}, json=LIST_TOOLS)
        assert refusal.status_code == 403 and "Origin" in refusal.json()["detail"]
    assert post({"Host": page}, json=LIST_TOOLS).status_code == 404


def test_stdio_outlives_bad_messages_and_ends_with_its_input(server, api):
    client = {"name": "test", "version": "1"}
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client}
    lines = [
        json.dumps(LIST_TOOLS | {"method": "initialize", "params": hello}),
        json.dumps({"jsonrpc": "2.0", "method": "notifications/initialized"}),
        "not JSON",
        json.dumps(LIST_TOOLS | {"id": 2, "params": {"cursor": "x" * 8 * MIB}}),
        json.dumps(LIST_TOOLS | {"id": 3}),
    ]
    environment = server.environment(WARREN_URL=api.url, WARREN_API_KEY=api.key)
    done = server.cli("mcp", input="\n".join(lines) + "\n", env=environment)
    replies = {reply.get("id"): reply for reply in map(json.loads, done.stdout.splitlines())}
    assert "error" in replies[2] and str(8 * MIB) in done.stderr
    assert replies[3]["result"]["tools"]


def test_the_tools_can_do_no_more_than_their_key(api, box):
    with connect(api, "http") as tools:
        assert "sandbox_not_found" in tools.error("list_files", sandbox=box.id)


def test_an_operators_mistake_is_refused_by_name(server, api):
    for query, named in [
        ("alow=example.com", "alow"),
        ("secret=token", "NAME@HOST"),
        ("allow=@python", "preset"),
        ("vcpus=many", "vcpus"),
        ("memory_mib=1", "memory_mib"),
        ("label=a&label=b", "twice"),
    ]:
        refusal = api.http.post(f"/mcp?{query}", headers=ACCEPT, json=LIST_TOOLS)
        assert refusal.status_code == 400 and named in refusal.json()["detail"], query
    with connect(api, "http", allow="not a host", **SMALL) as tools:
        assert re.search("operator's settings.*not a host", tools.error("create_sandbox"))
    refused = server.cli("mcp", "--label=", check=False)
    assert (refused.returncode, refused.stdout) == (1, "") and "`label`" in refused.stderr
