"""A real PostgreSQL, PgBouncer and S3 server, each in the namespace that it is made in."""

import os
import shutil
import signal
import socket
import subprocess
from contextlib import closing
from pathlib import Path
from typing import IO

import pytest

from .environment import CLUSTER_TOOLS, patience, wait_until
from .namespaces import Namespace, let_go_of_stores, shell, unshared


class Service:
    port: int

    def __init__(self, folder: Path, command: list[str | Path], **options: object) -> None:
        self.folder, self._command, self._options = folder, command, options
        self._namespace = Namespace("net")
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def launch(self) -> None:
        with self._log().open("ab") as log:
            self._spawn(log)

    def _log(self) -> Path:
        return self.folder.with_suffix(".log")

    def _spawn(self, log: IO[bytes]) -> None:
        with self._namespace.entered():
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            self._process = subprocess.Popen(self._command, cwd="/", **streams, **self._options)

    def start(self) -> None:
        if not self.running:
            self.launch()

        def is_ready() -> bool:
            assert self.running, self._log().read_text()[-3000:]
            with self._namespace.entered(), closing(socket.socket()) as probe:
                return probe.connect_ex(("127.0.0.1", self.port)) == 0 and self._answers()

        wait_until(is_ready, f"{type(self).__name__} is ready")

    def _answers(self) -> bool:
        raise NotImplementedError

    def stop(self, how: signal.Signals = signal.SIGKILL) -> None:
        if self._process and self.running:
            self._process.send_signal(how)
            self._process.wait(patience(60))

    def close(self) -> None:
        self.stop()
        self._namespace.close()


class Postgres(Service):
    port = 5432

    def __init__(self, folder: Path) -> None:
        versions = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
        if not versions:
            pytest.skip("a cluster needs PostgreSQL; install Debian's `postgresql`")
        self._programs = versions[-1].parent
        folder.mkdir()
        shutil.chown(folder, "postgres")
        initdb = [self._programs / "initdb", "--no-sync", "-U", "warren", "-A", "trust", folder]
        subprocess.run(initdb, user="postgres", cwd="/", check=True, capture_output=True)
        # Nothing but the cluster is on its network.
        (folder / "pg_hba.conf").write_text("host all all all trust\n")
        listening = ["-c", "listen_addresses=*", "-c", "unix_socket_directories="]
        command = [self._programs / "postgres", "-D", folder, *listening]
        super().__init__(folder, command, user="postgres")

    def _psql(self, query: str) -> "subprocess.CompletedProcess[str]":
        command = [self._programs / "psql", "-XAtq", "-h", "127.0.0.1", "-U", "warren", "postgres"]
        with self._namespace.entered():
            command += ["-v", "ON_ERROR_STOP=1"]
            return subprocess.run(command, input=query, capture_output=True, text=True)

    def _answers(self) -> bool:
        return self._psql("SELECT 1").returncode == 0

    def column(self, query: str) -> list[str]:
        done = self._psql(query)
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()

    def stop(self, how: signal.Signals = signal.SIGQUIT) -> None:
        """By default as a crash, which takes its other processes along."""
        super().stop(how)


class PgBouncer(Service):
    """With its default settings, before the `Postgres` of its namespace. A database's name is its
    pool mode."""

    port = 6432

    def __init__(self, folder: Path) -> None:
        program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
        if not program:
            pytest.skip("install Debian's `pgbouncer`")
        folder.mkdir()
        target = f"host=127.0.0.1 port={Postgres.port} dbname=postgres user=warren"
        lines = ["[databases]"]
        lines += [f"{mode} = {target} pool_mode={mode}" for mode in ("session", "transaction")]
        lines += ["[pgbouncer]", "listen_addr = *", "auth_type = any", "unix_socket_dir ="]
        (folder / "settings.ini").write_text("\n".join(lines) + "\n")
        super().__init__(folder, [program, folder / "settings.ini"], user="postgres")

    def _answers(self) -> bool:
        return True


class SeaweedFs(Service):
    port = 8333
    credentials = {"AWS_ACCESS_KEY_ID": "warren", "AWS_SECRET_ACCESS_KEY": "for-tests"}

    def __init__(self, folder: Path) -> None:
        self._weed = shutil.which("weed", path=f"{CLUSTER_TOOLS}:{os.environ['PATH']}")
        if not self._weed:
            pytest.skip("a cluster needs SeaweedFS; install micromamba, or put `weed` on PATH")
        folder.mkdir()
        self._program = os.open(self._weed, os.O_RDONLY)
        command = [f"/proc/{os.getpid()}/fd/{self._program}", "server", "-dir=/tmp"]
        command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
        command += ["-master.peers=none", "-master.volumeSizeLimitMB=1024", "-volume.max=64"]
        command += ["-s3", "-s3.ip.bind=0.0.0.0"]
        super().__init__(folder, command, env={"HOME": "/tmp", **self.credentials})

    def launch(self) -> None:
        # Its parts talk through sockets in /tmp, whose names are the same for every SeaweedFS.
        with self._log().open("ab") as log, unshared("mnt"):
            let_go_of_stores(but_for=[self.folder])
            shell(f"mount --bind '{self.folder}' /tmp")
            self._spawn(log)

    def close(self) -> None:
        super().close()
        os.close(self._program)

    def _shell(self, script: str) -> str:
        with self._namespace.entered():
            command = [self._weed, "shell", "-master=127.0.0.1:9333"]
            options = {"capture_output": True, "text": True, "timeout": patience(60)}
            return subprocess.run(command, input=script, **options).stdout

    def _answers(self) -> bool:
        return "warren" in self._shell("s3.bucket.create -name warren\ns3.bucket.list\n")

    def keys(self) -> set[str]:
        listing = self._shell("fs.ls /buckets/warren/objects\n").replace(">", " ").split()
        return {name for name in listing if len(name) == 32}
