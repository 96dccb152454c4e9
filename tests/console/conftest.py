"""Fixtures. Any test fails if its page breaks its security policy, throws, or asks another host."""

import shutil
import signal
from contextlib import contextmanager
from urllib.parse import urlsplit

import pytest
from harness import CLUSTER, patience

from .tab import Tab
from .webhook import Webhook

FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
    "--disable-gpu",
    # So that nothing but loopback can be reached.
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE *localhost",
]
REPORT_VIOLATIONS = """
addEventListener("securitypolicyviolation", (it) => reportError(new Error(it.violatedDirective)))
"""


@contextmanager
def open_window():
    playwright = pytest.importorskip("playwright.sync_api", reason="the console needs playwright")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("the console's tests need chromium on PATH")
    playwright.expect.set_options(timeout=patience(60) * 1000)
    with playwright.sync_playwright() as driver:
        launched = driver.chromium.launch(executable_path=chromium, args=FLAGS)
        # One window for all, since each is slow to open. The console keeps nothing beyond a tab.
        window = launched.new_context(viewport={"width": 1280, "height": 800})
        window.set_default_timeout(patience(60) * 1000)
        window.add_init_script(REPORT_VIOLATIONS)
        window.new_page()
        yield window


# Not for the session: Playwright holds this thread's event loop, which other tests need.
@pytest.fixture(scope="package")
def window():
    with open_window() as window:
        yield window


@pytest.fixture
def tab(window, server, api):
    """Not yet signed in. It closes before the project is emptied."""
    faults, hosts = [], set()
    with window.new_page() as page:
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda request: hosts.add(urlsplit(request.url).hostname))
        yield Tab(page, server, api)
    assert not faults
    assert all(host in (None, "127.0.0.1") or host.endswith("localhost") for host in hosts)


@pytest.fixture
def webhook(server, api):
    """The server may reach loopback meanwhile. `api` puts its flags back."""
    if CLUSTER:
        pytest.skip("a cluster's nodes do not share this loopback")
    server.stop(signal.SIGQUIT)
    server.start("--allow-internal", "127.0.0.1/32", "--allow-internal", "::1/128")
    with Webhook(api) as listening:
        yield listening
