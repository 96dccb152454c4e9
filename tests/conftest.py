"""Fixtures. Most tests want only `sandbox` or `api`, which share one server."""

import inspect
import secrets
import signal
from contextlib import ExitStack

import pytest

pytest.register_assert_rewrite("harness", "teams.load")

from harness import CLUSTER, MIB, Deployment, Server, host, patience  # noqa: E402

# Those whose logs a failure shows.
live_servers = []


class WithoutStandbys(Server):
    has_standbys = False


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run the long tests, and long forms")
    parser.addoption("--quick", action="store_true", help="skip the tests marked `extra`")
    parser.addoption("--seed", type=int, help="of random choices: 1, or with --full a new one")


def pytest_configure():
    # So that fixtures clean up when the run is told to end, as they do after Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    from harness.scheduling import ByFolder

    return ByFolder(config, log)


def pytest_collection_modifyitems(config, items):
    if CLUSTER:
        # These bring servers of their own, and so would test nothing of the cluster.
        own = [it for it in items if {"new_server", "small_server"} & set(it.fixturenames)]
        config.hook.pytest_deselected(items=own)
        items[:] = [item for item in items if item not in own]
    for item in items:
        if CLUSTER and (alone := item.get_closest_marker("one_machine")):
            item.add_marker(pytest.mark.skip(reason=f"one machine only: {alone.args[0]}"))
        if config.getoption("--quick") and item.get_closest_marker("extra"):
            item.add_marker(pytest.mark.skip(reason="extra: run it with `scripts/test tests`"))
        long = item.get_closest_marker("long")
        if not config.getoption("--full"):
            if long:
                item.add_marker(pytest.mark.skip(reason="long: run it with --full"))
        elif long or "full" in item.fixturenames:
            item.add_marker(pytest.mark.timeout(patience(3600)))


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport():
    report = (yield).get_result()
    if report.failed:
        for server in live_servers:
            report.sections.append((f"Log of the server in {server.home}", server.log_tail()))


def pytest_terminal_summary(terminalreporter):
    reports = terminalreporter.getreports("passed") + terminalreporter.getreports("failed")
    figures = [figure for report in reports for figure in report.user_properties]
    if figures:
        terminalreporter.section("measured")
        for name, value in figures:
            terminalreporter.line(f"{name}: {value}")


@pytest.fixture(scope="session")
def full(pytestconfig):
    """Whether to run a test's long form."""
    return pytestconfig.getoption("--full")


@pytest.fixture
def seed(pytestconfig, full, record_property, request):
    """For a test's random choices. A long form gets a new one each time, which is printed."""
    seed = pytestconfig.getoption("--seed") or (secrets.randbelow(1 << 30) + 1 if full else 1)
    if full:
        record_property(f"--seed of {request.node.name}", seed)
    return seed


def register(server, cleanup):
    live_servers.append(server)
    cleanup.callback(server.destroy)
    cleanup.callback(live_servers.remove, server)
    return server


def shared(server):
    """The body of a fixture whose server many tests use. The run fails if it leaks anything."""
    with ExitStack() as cleanup:
        yield register(server, cleanup).restore().start()
        server.delete_everything()
        server.assert_no_leaks()


@pytest.fixture(scope="session")
def server():
    yield from shared(Deployment())


@pytest.fixture(scope="session")
def small_server():
    """A second shared server, whose data directory is a small file system that tests may fill."""
    with ExitStack() as cleanup:
        server = register(WithoutStandbys(), cleanup)
        host.mount_new_xfs(server.data_dir, 6144 * MIB)
        yield server.restore().start()


@pytest.fixture
def new_server():
    """Makes servers of the test's own, without standbys: `new_server().restore().start(*flags)`."""
    with ExitStack() as cleanup:
        yield lambda: register(WithoutStandbys(), cleanup)


@pytest.fixture(autouse=True)
def standbys(request):
    """A shared server has its default settings, unless the test takes `server` as an argument.

    Such a test looks at the host, where standbys would blur what it counts.
    """
    if "server" in request.fixturenames:
        looks_at_host = "server" in inspect.signature(request.function).parameters
        request.getfixturevalue("server").set_standbys(not looks_at_host)


@pytest.fixture
def api(server):
    """A new project on the shared server, emptied afterwards.

    A test that has this may stop the server, or start it with other flags: that is put right too.
    """
    api = server.new_project()
    yield api
    if server.running and server.flags:
        server.kill()
    if not server.running:
        server.start()
    api.delete_everything()


@pytest.fixture
def sandbox(api):
    return api.create()
