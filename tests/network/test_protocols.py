"""Real gRPC, WebSocket and PostgreSQL clients in a guest, and real servers among the mocks."""

import io
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import pytest
from harness import wait_until
from harness.namespaces import shell

from .lab import marker
from .lab.guest import PROGRAMS, bearer

pytestmark = pytest.mark.host_only

API, DATABASE = "api.example.com", "db.example.com"
GRPC, WEBSOCKET = f"{API}:50051", f"{API}:8443"
LIBRARIES = "/home/user/libraries"

# In both, a message is sent only once the one before has been answered.
GRPC_CLIENT = f"""
import grpc, queue
messages = queue.Queue()
messages.put(b"one")
with grpc.secure_channel("{GRPC}", grpc.ssl_channel_credentials()) as channel:
    call = channel.stream_stream("/example.Mock/Echo")(iter(messages.get, None))
    for following in (b"two", None):
        print(next(call).decode())
        messages.put(following)
    print(list(call), call.code().name, dict(call.trailing_metadata())["seen"])
"""
WEBSOCKET_CLIENT = f"""
from websockets.sync.client import connect
with connect("wss://{WEBSOCKET}/") as peer:
    for message in ("one", "two"):
        peer.send(message)
        print(peer.recv())
"""
POSTGRES_CLIENT = f"""
import psycopg2
with psycopg2.connect("host={DATABASE} user=guest dbname=postgres").cursor() as cursor:
    cursor.execute("SELECT current_user, ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()")
    print(*cursor.fetchone())
"""


@pytest.fixture(scope="module")
def python(internet, shared_guest):
    """Runs a script in the guest, with the libraries of guest-requirements.txt."""
    folder = internet.folder / "libraries"
    version = shared_guest.run("python3", "--version").split()[1]
    internet.on_real_host(
        *(sys.executable, "-m", "pip", "install", "--quiet", "--root-user-action=ignore"),
        *("--no-deps", "--only-binary=:all:", f"--target={folder}"),
        *(f"--python-version={version}", "--platform=manylinux2014_x86_64"),
        f"--requirement={Path(__file__).with_name('guest-requirements.txt')}",
    )
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as packing:
        packing.add(folder, ".")
    route = f"{shared_guest.path}/files/archive"
    shared_guest.api.request("PUT", route, params={"path": LIBRARIES}, content=archive.getvalue())
    return lambda script: shared_guest.exec("python3", "-c", script, env={"PYTHONPATH": LIBRARIES})


@pytest.fixture(scope="module")
def streaming_sites(internet):
    ports = (address.split(":")[1] for address in (GRPC, WEBSOCKET))
    program = PROGRAMS / "streaming_sites.py"
    with internet.running(sys.executable, program, internet.certificate, *ports) as sites:
        assert sites.stdout.readline() == "ready\n"
        yield sites


@pytest.mark.parametrize(
    ("host", "client", "ending"),
    [(GRPC, GRPC_CLIENT, ["[] OK"]), (WEBSOCKET, WEBSOCKET_CLIENT, [])],
    ids=["grpc", "websocket"],
)
@pytest.mark.extra
def test_a_two_way_stream_gets_its_credential_and_is_scrubbed_of_it(
    guest, python, streaming_sites, host, client, ending
):
    guest.set_secret("token", secret := marker())
    guest.set_policy(allow=[host], inject=[bearer(host)])
    result = python(client)
    expected = [f"{start} Bearer {'*' * len(secret)}" for start in ("one", "two", *ending)]
    assert result["stdout"].splitlines() == expected, result
    assert streaming_sites.stdout.readline() == f"Bearer {secret}\n"


@pytest.fixture
def database_password(internet):
    """Of the role `app`, on a server that takes only SCRAM over TLS."""
    debians = max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    if not (initdb := debians or shutil.which("initdb")):
        pytest.skip("the PostgreSQL server is not installed")
    programs, password = Path(initdb).parent, marker()
    as_postgres = "setpriv --reuid=postgres --regid=postgres --clear-groups"
    with tempfile.TemporaryDirectory(prefix="warren-") as folder:
        shell(f"""
            cd '{folder}'
            echo {password} >password
            install -m 600 '{internet.certificate}' site.pem
            chown -R postgres .
            {as_postgres} {programs}/initdb --no-sync --no-locale -U app -A scram-sha-256 \
                --pwfile password data
            echo hostssl all all all scram-sha-256 >data/pg_hba.conf
        """)
        pem = f"{folder}/site.pem"
        command = [*as_postgres.split(), programs / "postgres", "-D", f"{folder}/data"]
        options = ["-F", "-h", "0.0.0.0", "-k", "", "--ssl=on"]
        with internet.running(
            *command, *options, f"--ssl_cert_file={pem}", f"--ssl_key_file={pem}"
        ):
            status = Path(folder, "data/postmaster.pid")
            wait_until(lambda: status.exists() and "ready" in status.read_text(), "it has started")
            yield password


def test_postgresql_with_scram_answers_a_guest_that_has_no_password(
    guest, python, database_password
):
    guest.allow(f"{DATABASE}:5432")
    assert python(POSTGRES_CLIENT)["exit_code"] == 1

    guest.set_secret("database", database_password)
    login = {"user": "app", "secret": "database", "database": "postgres"}
    guest.set_policy(allow=[f"{DATABASE}:5432"], inject=[{"host": DATABASE, "postgres": login}])
    result = python(POSTGRES_CLIENT)
    assert result["stdout"] == "app True\n", result
