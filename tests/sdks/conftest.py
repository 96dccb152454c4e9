"""Fixtures. E2B's SDKs run in the lab's namespaces, from which their own cloud is out of reach."""

import hashlib
import os
import shlex
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
from conftest import shared
from harness import BINARY, MEMORY_MIB, SEED, patience
from harness.environment import KEPT_SEEDS
from network.lab import Internet, LabServer

# The lab's certificate covers every name one level below it.
DOMAIN = "example.net"
PROXIES = {name: value for name, value in os.environ.items() if name.upper().endswith("_PROXY")}
HOSTS_ENVIRONMENT = dict(os.environ)
CHECKOUT = Path(__file__).parents[2]
NODE_PROJECT = Path(os.environ.get("WARREN_TEST_NODE_PROJECT", "/nowhere"))


class Wildcard(dict):
    """For the lab's name server."""

    def get(self, name, default=None):
        return "127.0.0.1" if name.endswith(f".{DOMAIN}") else default


def seed_with(template, internet):
    """A seed that has this built-in template too. Building it needs the host's package mirror."""
    folder = CHECKOUT / "templates" / template
    files = sorted(it for it in folder.rglob("*") if it.is_file() and it.suffix != ".pyc")
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
    seed = Path(f"{KEPT_SEEDS}-{template}-{digest[:8]}")
    script = CHECKOUT / "scripts/add-to-seed"
    internet.on_real_host(script, BINARY, SEED, template, seed, env=HOSTS_ENVIRONMENT)
    return seed


class SdkServer(LabServer):
    def __init__(self, internet, template=None):
        self._seed = seed_with(template, internet) if template else SEED
        super().__init__(internet)
        self._variables |= {"WARREN_DOMAIN": DOMAIN, "WARREN_LOG_LEVEL": "info"}
        self.port = self.address.rpartition(":")[2]
        self._plain_url, self._certificate = self.url, str(internet.certificate)

    def restore(self):
        return super().restore(self._seed)

    def serve_by(self, addressing):
        tls = ("--tls-cert", self._certificate, "--tls-key", self._certificate)
        flags = tls if addressing == "wildcard" else ()
        self.url = f"https://api.{DOMAIN}:{self.port}" if flags else self._plain_url
        if flags != self.flags:
            self.restart(*flags)


@pytest.fixture(scope="package")
def internet():
    with ExitStack() as cleanup, pytest.MonkeyPatch.context() as environment:
        internet = Internet(cleanup)
        internet.address_of = Wildcard()
        for name in PROXIES:
            environment.delenv(name)
        for name in ("SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS"):
            environment.setenv(name, str(internet.authority))
        yield internet


@pytest.fixture(scope="package")
def server(internet):
    yield from shared(SdkServer(internet))


@pytest.fixture
def addressing():
    """Unless the test is marked with `both_ways`."""
    return "plain"


both_ways = pytest.mark.parametrize(
    "addressing", ["plain", pytest.param("wildcard", marks=pytest.mark.extra)]
)


@pytest.fixture
def api(server, addressing, monkeypatch):
    """A new project, with the SDKs pointed at it as `warren e2b env` says."""
    server.serve_by(addressing)
    api = server.new_project()
    flags = ["--wildcard"] if addressing == "wildcard" else []
    environment = server.environment(WARREN_URL=server.url, WARREN_API_KEY=api.key)
    for line in server.cli("e2b", "env", *flags, env=environment).stdout.splitlines():
        verb, setting = shlex.split(line)
        if verb == "export":
            monkeypatch.setenv(*setting.split("=", 1))
        else:
            monkeypatch.delenv(setting, raising=False)
    yield api
    api.delete_everything()


@pytest.fixture
def create(api):
    """`Sandbox.create`, at the size that the server has booted already."""
    from e2b import Sandbox

    return lambda **options: Sandbox.create(memory_mb=MEMORY_MIB, **options)


@pytest.fixture
def node(api):
    """Runs a script from this folder, and returns what it prints."""
    if not (NODE_PROJECT / "node").exists():
        pytest.skip("the JavaScript SDK needs Node 22; install that, or micromamba")

    def run(script, *arguments):
        # From its input, so that Node looks for packages in its working directory.
        source = Path(__file__).with_name(script).read_text()
        command = [NODE_PROJECT / "node", "--input-type=module", "-", *map(str, arguments)]
        done = subprocess.run(
            command,
            input=source,
            cwd=NODE_PROJECT,
            capture_output=True,
            text=True,
            timeout=patience(240),
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    return run
