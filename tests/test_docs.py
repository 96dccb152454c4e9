"""The examples and links in the Markdown files, which are read from the files themselves.

An example is known by its page and its first words. Each is run by a test that has `@runs`, or is
named below with the reason why not.
"""

import base64
import functools
import json
import os
import re
import shlex
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import manual
import pytest
from harness import BINARY, Sandbox, wait_until
from templates.images import Layout

pytestmark = pytest.mark.host_only

INTERPRETER = "builds the interpreter's template, which takes minutes and package mirrors"
STACKS = "is run by the tests in tests/stacks, or stands for what they do"
PACKAGES = "is run by own_sdks/test_packages.py, or stands for what that does"
KUBERNETES = "needs a Kubernetes cluster"
SYSTEMD = "changes the host's systemd"
CLUSTER = "needs a cluster"
SUITE = "runs this suite"
DIAGRAM = "is a diagram"

NOT_RUN = {
    ("README.md", "scripts/quickstart"): "installs packages as root, and runs this suite",
    ("README.md", "from warren"): PACKAGES,
    ("README.md", "import {"): PACKAGES,
    ("CONTRIBUTING.md", "scripts/test"): SUITE,
    ("deploy/README.md", "docker build --platform"): "needs Docker and a registry",
    ("deploy/README.md", "kubectl label node"): KUBERNETES,
    ("deploy/README.md", "kubectl create namespace"): KUBERNETES,
    ("deploy/README.md", "docker build --file"): "needs Docker, Kind and the internet",
    ("deploy/README.md", "sudo install"): SYSTEMD,
    ("deploy/README.md", "[Service]"): SYSTEMD,
    ("docs/api.md", '{"title"'): "is a reply",
    ("docs/architecture.md", "command line, console"): DIAGRAM,
    ("docs/architecture.md", "create\n"): DIAGRAM,
    ("docs/architecture.md", "guest "): DIAGRAM,
    ("docs/console.md", "scripts/lint-console"): SUITE,
    ("docs/desktop.md", "warren create"): STACKS,
    ("docs/desktop.md", "browser ="): STACKS,
    ("docs/docker.md", "warren create"): STACKS,
    ("docs/docker.md", "FROM docker"): STACKS,
    ("docs/e2b.md", "warren run --template code-interpreter-v1"): INTERPRETER,
    ("docs/e2b.md", "warren run --template e2b-base"): "takes minutes; test_e2b_base.py builds it",
    ("docs/mcp.md", '{"mcpServers": {"warren": {"command"'): "is an MCP client's settings",
    ("docs/mcp.md", '{"mcpServers": {"warren": {"type"'): "names a server on another host",
    ("docs/mcp.md", "warren run --template code-interpreter-v1"): INTERPRETER,
    ("docs/operations.md", "clients -->"): DIAGRAM,
    ("docs/operations.md", "export WARREN_CLUSTER_KEY"): CLUSTER,
    ("docs/operations.md", "warren down"): CLUSTER,
    ("docs/operations.md", "warren node drain"): CLUSTER,
    ("docs/performance.md", "warren bench"): "takes minutes, and a quiet host",
    ("docs/performance.md", "cargo build"): "runs a part of this suite",
    ("docs/sdks.md", "pip install"): PACKAGES,
    ("docs/sdks.md", "from warren.inspect"): PACKAGES,
    ("docs/security.md", "scripts/containment"): "runs a part of this suite",
    ("docs/storage.md", '{"created_unix_ms"'): "is a file that the server writes",
    ("docs/tutorial.md", "scripts/quickstart"): "installs programs as root",
}
# In examples whose other lines are run.
LINES_NOT_RUN = {
    ("README.md", "warren run --template python:"): "pulls an image from the internet",
    ("docs/templates.md", "warren run --template python:"): "pulls an image from the internet",
}
# Code in a sentence that only looks like a command.
NOT_COMMANDS = {"warren objects 1"}
POLICY = ("docs/network.md", '{\n"allow"')
REQUEST_RULES = ("docs/network.md", '{"allow"')
CREDENTIALS = ("docs/credentials.md", '{"allow"')
RUN = [POLICY, REQUEST_RULES, CREDENTIALS]

CSV = "team,amount\nresearch,3\nsales,4\n"
SUMMARISE = 'import json; json.dump(len(open("data.csv").readlines()), open("summary.json", "w"))'
UNIT_TEST = """import unittest
class Test(unittest.TestCase):
    def test_it(self):
        open("tested", "w").close()
"""
HOME = "/home/user"


def runs(page, *starts):
    """Gives the test these examples as its `shell`, and runs whatever lines it leaves."""
    RUN.extend((page, start) for start in starts)

    def decorate(test):
        @functools.wraps(test)
        def whole(**fixtures):
            test(**fixtures)
            fixtures["shell"].finish()

        return pytest.mark.parametrize("shell", [(page, starts)], indirect=True, ids=[page])(whole)

    return decorate


@pytest.fixture
def shell(request, server, api, tmp_path):
    page, starts = request.param
    left_out = tuple(start for named, start in LINES_NOT_RUN if named == page)
    commands = [it for start in starts for it in manual.example(page, start).commands]

    programs, folder = tmp_path / "bin", tmp_path / "work"
    programs.mkdir()
    folder.mkdir()
    (programs / "warren").symlink_to(BINARY)
    # The tests' own Python has pip and E2B's SDK.
    path = os.pathsep.join([str(programs), str(Path(sys.executable).parent), os.environ["PATH"]])
    inherited = server.environment(WARREN_URL=api.url, WARREN_API_KEY=api.key, PATH=path)
    hosts_own = re.compile(r"E2B_.*|.*_proxy|.*DISPLAY|BROWSER", re.IGNORECASE)
    environment = {name: it for name, it in inherited.items() if not hosts_own.fullmatch(name)}

    def check(command):
        """An edited page must not make the tests pull an image, or touch the host's own Warren."""
        assert not re.search(r":7420\b|(?<![\w/.-])/(var/lib|mnt|srv|etc)/", command), command
        for arguments in manual.invocations(command):
            for flag, value in pairwise(part for it in arguments for part in it.split("=", 1)):
                if flag in ("--template", "--from") and not (folder / value).exists():
                    built = {it["name"] for it in api.items("/v1/templates")}
                    assert value in built - {"code-interpreter-v1"}, f"needs a download: {command}"

    commands = [it for it in commands if not it.startswith(left_out)]
    shell = manual.Shell(commands, folder, environment, check)
    shell.write("data.csv", CSV)
    shell.replacements["python3 -c '...'"] = f"python3 -c {shlex.quote(SUMMARISE)}"
    return shell


def named(api, name):
    return Sandbox(api, api.get(f"/v1/sandboxes/{name}")["id"])


def test_every_example_is_run_or_named_with_a_reason():
    known = [manual.example(*name) for name in [*RUN, *NOT_RUN]]
    assert len(set(known)) == len(known), "an example is both run and named as not run"
    others = [it for it in manual.examples() if it not in known]
    assert others == [], "run these with @runs, or name them in NOT_RUN"

    for page, start in LINES_NOT_RUN:
        lines = [line for it in known if it.page == page for line in it.commands]
        assert sum(line.startswith(start) for line in lines) == 1, (page, start)


def test_every_subcommand_and_flag_is_one_that_help_lists():
    lines = []
    for it in manual.examples():
        if it.language in manual.SHELLS:
            lines += [(it.page, line) for line in it.commands]
        elif it.language == "json":
            for client in json.loads(it.text).get("mcpServers", {}).values():
                if "command" in client:
                    lines.append((it.page, shlex.join([client["command"], *client["args"]])))
    for page, text in manual.pages().items():
        spans = manual.CODE_SPAN.findall(manual.prose(text))
        lines += [(page, span.replace("\n", " ")) for span in spans if span not in NOT_COMMANDS]

    calls = [(page, it) for page, line in lines for it in manual.invocations(line)]
    assert ("docs/e2b.md", ["e2b", "env"]) in calls
    assert [(page, it, wrong) for page, it in calls if (wrong := manual.unknown_words(it))] == []


@pytest.mark.parametrize(
    ("line", "unknown"),
    [
        ("warren --data-dir here exec box -w there -- ls --colour  # --no", []),
        ("warren template biuld app .", ["biuld"]),
        ("sudo A=b warren fork box --copies=2 -z", ["--copies", "-z"]),
        ('eval "$(warren e2b env --wild)"', ["--wild"]),
    ],
)
def test_a_wrong_subcommand_or_flag_is_noticed(line, unknown):
    assert [manual.unknown_words(it) for it in manual.invocations(line)] == [unknown]


def test_every_relative_link_and_anchor_resolves():
    assert {"README.md", "docs/api.md"} <= manual.pages().keys()
    broken = {page: manual.broken_links(page, text) for page, text in manual.pages().items()}
    assert {page: links for page, links in broken.items() if links} == {}


def test_a_broken_link_is_noticed():
    text = "[a](gone.md) [`b`](api.md#gone) ![c](#gone) [d](../README.md#warren) `[e](code)`"
    assert manual.broken_links("docs/cli.md", text) == ["gone.md", "api.md#gone", "#gone"]


@runs("README.md", "warren run --in")
def test_the_readmes_tour(shell, api):
    shell.through("warren run --in")
    assert shell.read("summary.json") == "3"

    shell.through("warren create")
    box = named(api, "box")
    assert api.get(f"{box.path}/network")["allow"] == ["api.example.com"]
    box.write("work/notes", b"kept")
    shell.through("warren exec box -- rm")
    assert "work" not in box.names_in(HOME)
    assert "rm -rf /home/user/work" in shell.through("warren history")
    shell.through("warren undo")
    assert box.read("work/notes") == b"kept"

    copies = shell.through("warren fork").split()
    assert [Sandbox(api, id).info()["state"] for id in set(copies)] == ["running"] * 10
    assert Sandbox(api, copies[-1]).read("work/notes") == b"kept"
    shell.through("warren pause")
    assert box.info()["state"] == "paused"


@runs(
    "docs/tutorial.md",
    "warren create",
    "warren exec lab -- sh -c 'python3",
    "warren exec lab -- sh -c 'curl",
    "warren checkpoint",
    "warren exec lab -- sh -c 'kill",
    "warren rollback",
    "warren rm",
)
@pytest.mark.extra
def test_the_tutorial(shell, api):
    assert shell.through("warren exec lab -- wc") == "3 budget.csv\n"
    assert shell.through("warren exec lab -- curl") == CSV
    assert shell.through("warren exec lab -- sh -c 'curl") == "refused\n"
    assert re.search(r"not_allowed +example.com", shell.through("warren network log"))

    assert shell.through("warren exec lab -- sh -c 'curl") == "broken\n"
    assert re.search(rf"^D\s+{HOME}/budget.csv$", shell.through("warren diff"), re.MULTILINE)
    assert shell.through("warren exec lab -- curl") == CSV
    kept = named(api, "lab").info()["kept_checkpoint_id"]
    assert kept in shell.through("warren checkpoints")

    shell.through("warren rm")
    assert (api.sandboxes(), api.items("/v1/checkpoints")) == ([], [])


@pytest.mark.extra
@runs("docs/volumes.md", "warren volume create")
def test_the_tour_of_volumes(shell, api):
    assert shell.through("warren run") == "3 /in/data.csv\n"
    shell.through("warren volume rm")
    assert api.items("/v1/volumes") == []


@pytest.mark.extra
@runs("docs/ssh.md", "warren create")
def test_the_tour_of_ssh(shell):
    assert shell.through("warren ssh box") == "Linux\n"
    assert shell.through("ssh -F") == "42\n"
    shell.through("scp")
    assert shell.read("copy.py") == "print(6 * 7)\n"


@pytest.mark.extra
@runs("docs/history.md", "warren create", "forks=", "job=")
def test_the_tour_of_history(shell, api):
    assert shell.through("warren bisect").startswith("2  sed -i")
    assert shell.through("warren diff").endswith("-print(6 * 7)\n+print(6 * 7\n")
    shell.through("warren undo")
    box = named(api, "box")
    assert box.run("python3", "app/main.py") == "42"

    shell.through("warren rm")
    assert box.read("app/main.py") == b"print(42)\n" and len(api.sandboxes()) == 1
    assert "http.server" in shell.through("warren ps")


@pytest.mark.long
@runs("docs/cli.md", "warren run --in")
def test_the_command_lines_tour(shell, api):
    shell.through("warren run --in")
    assert shell.read("summary.json") == "3"

    shell.write("project/test_it.py", UNIT_TEST)
    shell.through("warren exec")
    box = named(api, "box")
    assert "tested" in box.names_in("project")

    shell.through("warren shell", input="touch typed; exit\n")
    assert re.search(rf"^A\s+{HOME}/typed$", shell.through("warren diff"), re.MULTILINE)
    shell.through("warren rollback")
    assert "typed" not in box.names_in(HOME)
    shell.through("warren rm")
    assert (api.sandboxes(), api.items("/v1/checkpoints")) == ([], [])


@runs("docs/api.md", "export WARREN_URL", "started=")
def test_the_api_through_curl(shell, api):
    shell.write("admin.key", api.key)
    shell.replacements |= {"http://127.0.0.1:7420": api.url, "sudo cat /var/lib/warren/": "cat "}
    del shell.environment["WARREN_URL"], shell.environment["WARREN_API_KEY"]
    # The later example needs the sandbox that the first one ends by deleting.
    shell.remaining.sort(key=lambda command: "-X DELETE" in command)

    def reply(start):
        # curl succeeds whatever the status is.
        return json.loads(shell.through(start))

    assert reply("api /v1/sandboxes ")["state"] == "succeeded"
    assert reply("api '/v1/sandboxes/demo/files")["path"] == f"{HOME}/data.csv"
    assert reply("api /v1/sandboxes/demo/exec")["stdout"] == "3 data.csv\n"
    assert reply("api /v1/sandboxes/demo/checkpoints")["state"] == "succeeded"
    assert reply("api /v1/sandboxes/demo/rollback")["state"] == "succeeded"

    *output, end = map(json.loads, re.findall(r"^data: ?(.*)", shell.through("curl -N"), re.M))
    assert b"".join(base64.b64decode(it["data"]) for it in output) == b"one\ntwo\n"
    assert end["exit_code"] == 0

    api.finish(reply("api '/v1/sandboxes/demo?purge"))
    assert (api.sandboxes(), api.items("/v1/checkpoints")) == ([], [])


@pytest.mark.long
@runs("docs/checkpoints.md", "warren cp --checkpoint")
def test_reading_old_files(shell, api):
    box = api.create(name="box")
    box.write("report.csv", b"old")
    box.checkpoint(name="before")
    box.write("report.csv", b"newer")

    shell.through("warren cp")
    assert shell.read("report.csv") == "old"
    assert re.search(rf"^M\s+{HOME}/report.csv$", shell.through("warren diff"), re.MULTILINE)


@pytest.mark.long
@runs("docs/checkpoints.md", "warren export")
def test_exporting_and_importing(shell, api):
    box = api.create()
    box.write("report.csv", b"moved")
    box.checkpoint(name="before")

    assert Sandbox(api, shell.through("warren create").strip()).read("report.csv") == b"moved"


@pytest.mark.long
@runs("docs/checkpoints.md", "warren backup")
def test_backing_up_and_restoring(shell, api, new_server):
    box = api.create()
    box.write("report.csv", b"saved")
    box.pause()

    restored = new_server()
    shell.replacements |= {"/mnt/": f"{restored.home}/", "/srv/warren": restored.data_dir}
    shell.through("warren restore")
    assert Sandbox(restored.start().client(api.key), box.id).read("report.csv") == b"saved"


@pytest.mark.long
@runs("docs/templates.md", "warren run --template")
def test_building_templates(shell, api, tmp_path):
    Layout(tmp_path / "layout").copy("busybox", f"docker-archive:{shell.folder}/tools.tar")
    shell.write("Dockerfile", "FROM base\nCOPY data.csv .\n")
    source = api.create()
    source.write("imported", b"rows")
    source.checkpoint(name="after-import")

    def sandbox_of(template):
        shell.through(f"warren template build {template} ")
        created = api.operate("POST", "/v1/sandboxes", json={"template": template})
        return Sandbox(api, created["id"])

    assert sandbox_of("tools").run("readlink", "/bin/sh") == "busybox"
    assert sandbox_of("web").run("curl", "-fsS", "localhost:8000/data.csv") == CSV.strip()
    assert sandbox_of("loaded").read("imported") == b"rows"
    assert Sandbox(api, shell.through("warren create").strip()).read("data.csv") == CSV.encode()


@runs("docs/network.md", "warren create --name agent")
def test_approvals_and_request_rules(shell, api):
    agent = Sandbox(api, shell.through("warren create").strip())
    # It is held, so it connects to nothing.
    agent.start("curl", "https://example.org/held")
    wait_until(lambda: api.items("/v1/approvals"), "the request is held")
    assert "GET example.org:443/held" in shell.through("warren approvals")
    rules = json.loads(manual.example(*REQUEST_RULES).text)
    assert rules.items() <= api.request("PUT", f"{agent.path}/network", json=rules).json().items()


@runs("docs/credentials.md", "warren secret set")
def test_credentials(shell, api):
    shell.write("policy.json", manual.example(*CREDENTIALS).text)
    shell.write("secret-access-key.txt", "the-real-key\r\n  \n")
    key = subprocess.check_output(["openssl", "genpkey", "-algorithm", "ed25519"], text=True)
    shell.write("id_ed25519", key)
    deployer = Sandbox(api, shell.through("warren create").strip())
    assert "placeholder" in deployer.run("printenv", "AWS_SECRET_ACCESS_KEY")


@pytest.mark.long
@runs("docs/network.md", "warren secret set")
def test_secrets_and_policies(shell, api):
    policy = manual.example(*POLICY).text
    shell.write("policy.json", policy)
    shell.write("token.txt", "the-real-token\n")
    # It connects to nothing.
    shell.write("job.py", "import os; print(os.environ['EXAMPLE'])")
    box = api.create(name="box")

    placeholder = shell.through("warren run").strip()
    assert placeholder and "the-real-token" not in placeholder

    shell.through("warren network set")
    in_force = api.get(f"{box.path}/network")
    for field in ("allow", "deny", "passthrough"):
        assert in_force[field] == json.loads(policy)[field]

    with shell.endless("warren network log") as lines:
        # The gateway answers this itself.
        box.exec("getent", "hosts", "admin.example.org")
        assert "denied" in next(line for line in lines if "admin.example.org" in line)


@pytest.mark.long
@runs("docs/e2b.md", 'eval "$(warren e2b env)"')
def test_e2bs_sdk(shell, api):
    shell.through("eval")
    # Or the next line would call E2B's cloud.
    assert shell.environment["E2B_API_URL"].startswith(api.url)
    assert shell.environment["E2B_SANDBOX_URL"].startswith(api.url)
    assert shell.through("python3").startswith("Linux ")
    assert len(api.sandboxes()) == 1


@runs("docs/sharing.md", "warren project create")
def test_capping_a_project(shell, server):
    shell.environment["WARREN_API_KEY"] = server.admin.key
    project = f"/v1/projects/{shell.through('warren project create').strip()}"
    assert server.admin.get(project)["quotas"]["disk_mib_per_s"] == 200
    server.admin.delete(project)


@runs("docs/teams.md", "warren key create")
def test_a_key_and_its_event(shell, api):
    assert "name=alice role=member" in shell.through("warren events")


@runs("docs/console.md", "warren console")
def test_the_consoles_link_where_there_is_no_desktop(shell, api):
    assert shell.through("warren console").startswith(f"{api.url}/#")
    assert shell.through("warren console --print").startswith(f"{api.url}/#")
