"""`e2b-base`, which stands in for E2B's default template once it is built."""

import pytest
from conftest import shared
from harness import MEMORY_MIB, patience

from .conftest import SdkServer

e2b = pytest.importorskip("e2b")
pytestmark = [pytest.mark.host_only, pytest.mark.long, pytest.mark.timeout(patience(3600))]

PROGRAMS = """set -e
echo '#include <iostream>\nint main() { std::cout << "C++ "; }' > hello.cc
make --silent hello && ./hello
mkdir tool && cd tool
echo '{"name": "tool", "version": "1.0.0", "bin": "tool.js"}' > package.json
echo '#!/usr/bin/env node\nconsole.log("Node")' > tool.js
npm install --silent --offline --global . && tool
"""


@pytest.fixture(scope="module")
def server(internet):
    yield from shared(SdkServer(internet, "e2b-base"))


def test_the_default_sandbox_compiles_and_installs_node_packages(api):
    api.operate("POST", "/v1/sandboxes", json={"template": "e2b-base"})
    sandbox = e2b.Sandbox.create()
    assert sandbox.commands.run(PROGRAMS, timeout=patience(600)).stdout == "C++ Node\n"
    listed = e2b.Sandbox.list(e2b.SandboxQuery(template="base")).next_items()
    assert sandbox.sandbox_id in [it.sandbox_id for it in listed]


def test_a_build_from_the_base_image_has_them_too(api):
    template = e2b.Template().from_base_image().run_cmd("node --version && yarn --version && cc -v")
    e2b.Template.build(template, "app", memory_mb=MEMORY_MIB)
    assert e2b.Template.exists("app")
