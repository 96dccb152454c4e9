"""A data directory, the server that runs on it, and all that they have put on the host."""

import json
import os
import re
import secrets
import shutil
import signal
import socket
import sqlite3
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from . import host
from .api import Api, Sandbox
from .environment import BINARY, KEPT_SEEDS, SEED, VMM, patience, wait_until

# VMs touch little of their memory, so no test should depend on how much this host has.
CAPACITY_MIB = 65536
STORE_ENTRIES = ("checkpoints/*", "layers/*", "cache/*/*", "vms/*")


def reserve_port() -> socket.socket:
    """Bound but not listening, this keeps a port ours across a server's restarts."""
    port = socket.socket()
    port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    port.bind(("127.0.0.1", 0))
    return port


class Server:
    """Begins with no data directory. `destroy` removes everything, whatever state it is in.

    Only this server's processes, cgroups and mounts are ever looked at: others may be running.
    """

    has_standbys = True

    def __init__(self, home: Path | None = None) -> None:
        # Holds the data directory, the log, and whatever else a test wants removed with them.
        self.home = home or Path(tempfile.mkdtemp(prefix="warren-")).resolve()
        self.data_dir = self.home / "data"
        self.log = self.home / "server.log"
        self.flags: tuple[str, ...] = ()
        # A command line that ends by running the rest as the server.
        self.wrapper: list[str] = []
        self._process: subprocess.Popen[bytes] | None = None
        self._mark = (1 << 30) + secrets.randbits(30)
        self._built_in_layers: list[str] = []
        self._vm_ids: set[str] = set()
        self._port = reserve_port()
        self.address = f"127.0.0.1:{self._port.getsockname()[1]}"
        self.url = f"http://{self.address}"

    @property
    def store(self) -> Path:
        return self.data_dir / "store"

    @property
    def pid(self) -> int:
        assert self._process, "the server was never started"
        return self._process.pid

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def command_line(self, *arguments: str | Path) -> list[str]:
        return [*host.marking(self._mark), str(BINARY), *map(str, arguments)]

    def environment(self, **variables: str) -> dict[str, str]:
        """Points the command line at this data directory, and at no other server."""
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("WARREN_")}
        ours = {"WARREN_DATA_DIR": str(self.data_dir), "WARREN_LISTEN": self.address}
        if not self.has_standbys:
            ours["WARREN_STANDBY_MEMORY_MIB"] = "0"
        return {**inherited, **ours, "WARREN_VMM": VMM, **variables}

    def cli(
        self, *arguments: str | Path, check: bool = True, **options: Any
    ) -> "subprocess.CompletedProcess[Any]":
        """Runs `warren` on this data directory. `options` are those of `subprocess.run`."""
        defaults = {"env": self.environment(), "text": True, "timeout": patience(240)}
        if "input" not in options:
            defaults["stdin"] = subprocess.DEVNULL
        done = subprocess.run(
            self.command_line(*arguments), capture_output=True, **defaults | options
        )
        assert done.returncode == 0 or not check, f"warren {arguments} failed: {done.stderr}"
        return done

    def restore(self, backup: Path = SEED) -> "Server":
        self.cli("restore", backup, "--data-dir", self.data_dir)
        if str(backup).startswith(f"{KEPT_SEEDS}-"):
            # A Dockerfile's steps leave layers beneath its template, which no row names.
            self._built_in_layers = [it.stem for it in backup.rglob("*.disk")]
        return self

    def start(self, *flags: str) -> "Server":
        """Returns once it accepts requests. `flags` are added to `warren serve`."""
        self.launch(*flags)
        return self.wait_until_ready()

    def launch(self, *flags: str) -> None:
        assert not self.running
        self.flags = flags
        with self.log.open("ab") as log:
            self._process = subprocess.Popen(
                [*self.wrapper, *self.command_line("serve", *flags)],
                env=self.environment(WARREN_MEMORY_CAPACITY_MIB=str(CAPACITY_MIB)),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def wait_until_ready(self) -> "Server":
        wait_until(self._has_announced_itself, "the server accepts requests")
        return self

    def _has_announced_itself(self) -> bool:
        assert self.running, f"the server exited:\n{self.log_tail()}"
        try:
            return json.loads((self.data_dir / "server.json").read_text())["pid"] == self.pid
        except FileNotFoundError:
            return False

    def stop(self, how: signal.Signals = signal.SIGTERM) -> int:
        """Returns its exit status."""
        assert self._process and self.running, f"the server is not running:\n{self.log_tail()}"
        self._process.send_signal(how)
        status = self._process.wait(patience(120))
        self._note_vms()
        return status

    def set_standbys(self, wanted: bool) -> None:
        """Restarts the server if need be. Its sandboxes run on, and its standbys end."""
        if wanted != self.has_standbys:
            self.has_standbys = wanted
            self.stop(signal.SIGQUIT)
            self.start(*self.flags)

    def kill(self) -> None:
        self.stop(signal.SIGKILL)

    def kill_with_its_vms(self) -> None:
        """What a reboot of the host does to processes."""
        while pids := host.marked_processes(self._mark):
            # The server goes first, so that it cannot react.
            host.kill(*sorted(pids, key=lambda pid: not self.running or pid != self.pid))
        if self._process:
            self._process.wait()
        self._note_vms()

    def clear_cache(self) -> None:
        """So that launches have to read what is stored."""
        assert not self.running
        shutil.rmtree(self.store / "cache")

    @contextmanager
    def disk_full(self, spare_bytes: int) -> Iterator[None]:
        """For a data directory that is a file system of its own."""
        with tempfile.TemporaryDirectory(dir=self.data_dir) as links:
            # Or the server would make room by giving up its caches.
            for image in self.store.glob("cache/*/*"):
                with suppress(FileNotFoundError):
                    os.link(image, Path(links) / image.name)
            with host.bytes_left(self.data_dir, spare_bytes):
                yield

    def log_tail(self, lines: int = 60) -> str:
        # A server that the command line started logs in the data directory.
        logs = [log for log in (self.log, self.data_dir / "server.log") if log.exists()]
        text = "".join(log.read_text(errors="replace") for log in logs)
        return "\n".join(text.splitlines()[-lines:])

    def client(self, key: str) -> Api:
        api = Api(self.url, key)
        api.http.event_hooks = {"response": [lambda _: self._note_vms()]}
        return api

    @property
    def admin(self) -> Api:
        return self.client((self.data_dir / "admin.key").read_text().strip())

    def new_project(self, **quotas: int) -> Api:
        """A client whose key opens a new, empty project."""
        name = f"test-{secrets.token_hex(6)}"
        return self._enter(self.admin.post("/v1/projects", name=name, quotas=quotas))

    def _enter(self, project: dict[str, Any]) -> Api:
        api = self.client(self.admin.post("/v1/keys", project=project["id"])["key"])
        api.project = project["id"]
        return api

    def _note_vms(self) -> list[str]:
        """Remembers the VMs' ids, by which their cgroups can be told from other servers'."""
        try:
            ids = os.listdir(self.store / "vms")
        except FileNotFoundError:
            return []
        self._vm_ids.update(ids)
        return ids

    def vms(self) -> list[host.Vm]:
        """Those whose VMM is running."""
        found = []
        for id in self._note_vms():
            with suppress(FileNotFoundError, json.JSONDecodeError):
                record = json.loads((self.store / "vms" / id / "vm.json").read_text())
                found.append(host.Vm(id, record["pid"], record["uid"], record["sandbox"]))
        ours = self.vmm_processes()
        return [vm for vm in found if vm.pid in ours]

    def vm_of(self, sandbox: Sandbox) -> host.Vm:
        def only_one() -> host.Vm | None:
            vms = [vm for vm in self.vms() if vm.sandbox == sandbox.id]
            return vms[0] if len(vms) == 1 else None

        return wait_until(only_one, f"{sandbox.id} has exactly one VM")

    def vmm_processes(self) -> list[int]:
        """This server's descendants and those of earlier ones, but for helpers and spare jails."""
        processes = host.marked_processes(self._mark)
        others = set(self.pagers())
        if self.running:
            others.update([self.pid, *host.workers_of(self.pid, "gateway")[:1]])
        others.update(pid for id in self.spares() for pid in host.processes_of(id))
        return [pid for pid in processes if pid not in others and host.is_running(pid)]

    def pagers(self) -> list[int]:
        return [pid for pid in host.marked_processes(self._mark) if host.is_pager(pid)]

    def spares(self) -> list[str]:
        """The ids of the jails that are ready for any launch."""
        return [marker.parent.name for marker in self.store.glob("vms/*/spare")]

    def _cgroups(self) -> list[Path]:
        self._note_vms()
        logged = re.findall(r"\bvm[0-9a-z]{20}\b", self.log_tail(lines=1 << 30))
        return [cgroup for id in self._vm_ids.union(logged) for cgroup in host.cgroups_of(id)]

    def column(self, query: str) -> list[str]:
        with closing(sqlite3.connect(f"file:{self.data_dir}/warren.db?mode=ro", uri=True)) as db:
            return [str(value) for (value,) in db.execute(query)]

    def _stray_files(self) -> list[str]:
        """What is in the store's folders, and belongs to no built-in template or kernel."""
        of_base = "SELECT id FROM checkpoints WHERE cause = 'template' AND project_id IS NULL"
        needed = ("modules", *self.column(of_base), *self._built_in_layers)
        files = [file for pattern in STORE_ENTRIES for file in self.store.glob(pattern)]
        return [str(file) for file in files if not file.name.startswith(needed)]

    def leaks(self) -> list[str]:
        """What is on the host, besides standbys and spares, that an empty server has no need of."""
        mounts = set(host.mounts_under(self.data_dir)) - {self.data_dir, self.store}
        standbys = [vm for vm in self.vms() if self.has_standbys and not vm.sandbox]
        expected = {f"process {vm.pid}" for vm in standbys}
        expected |= {f"descriptor {os.readlink(vm.proc / 'ns/net')}" for vm in standbys}
        spares = self.spares() if self.has_standbys else []
        held = {f"descriptor {target}" for target in host.vm_descriptors(self.pid)} - expected
        # Each spare has a network namespace, and perhaps a tap.
        namespaces = {it for it in held if "net:" in it}
        if spares and len(namespaces) <= len(spares):
            held = set()
        found = [
            *(f"process {pid}" for pid in self.vmm_processes()),
            *(f"pager {pid}" for pid in self.pagers()[1:]),
            *(f"cgroup {cgroup}" for cgroup in self._cgroups()),
            *(f"mount {mount}" for mount in mounts),
            *(f"file {file}" for file in self._stray_files()),
            *held,
        ]
        ids = [*spares, *(vm.id for vm in standbys)]
        return [it for it in set(found) - expected if not any(id in it for id in ids)]

    def assert_no_leaks(self) -> None:
        """Every project must be empty by now."""
        with suppress(AssertionError):
            # After a restart, a cluster collects nothing until its old leader's lease has run out.
            wait_until(lambda: not self.leaks(), "nothing is left", seconds=90)
        leaks = self.leaks()
        inside = list(self.store.glob("vms/*/*"))
        assert not leaks, f"left on the host: {leaks}\n{inside}\n{self.log_tail()}"

    def delete_everything(self) -> None:
        """In every project."""
        for project in self.admin.items("/v1/projects"):
            self._enter(project).delete_everything()

    def destroy(self) -> None:
        try:
            self.kill_with_its_vms()
            for cgroup in self._cgroups():
                host.remove_cgroup(cgroup)
        finally:
            self._port.close()
            host.release(self.home)
            shutil.rmtree(self.home)
