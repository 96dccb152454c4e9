"""Two control replicas and two nodes, on PostgreSQL and SeaweedFS, behind one address.

    the tests --> a forwarder --> hub: a bridge, PostgreSQL, SeaweedFS
                                    |-- control-1    |-- node-1
                                    |-- control-2    |-- node-2

Each is a network namespace with no other interface. The cluster stands in for a `Server`, and
begins as the seed's single machine, which `warren import` makes its first node.
"""

import secrets
import shutil
import signal
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from . import host
from .api import Api, Sandbox
from .environment import SEED, wait_until
from .forwarder import Forwarder
from .namespaces import Namespace, shell, unshared
from .server import Server, reserve_port
from .services import Postgres, SeaweedFs, Service

HUB = "10.77.0.1"


class Part(Server):
    """One process of a cluster, on a machine of its own."""

    def __init__(self, cluster: "Cluster", role: str, number: int) -> None:
        super().__init__()
        self.cluster, self.role, self.name = cluster, role, f"{role}-{number}"
        self.log = cluster.log
        self.ip = "127.0.0.1"
        self.namespace: Namespace | None = None
        self.cluster_port = reserve_port()
        # An empty value unsets its variable.
        self.overrides: dict[str, str] = {}

    @property
    def api_address(self) -> tuple[str, int]:
        return self.ip, self._port.getsockname()[1]

    @property
    def cluster_address(self) -> str:
        return f"{self.ip}:{self.cluster_port.getsockname()[1]}"

    def command_line(self, *arguments: str | Path) -> list[str]:
        entering = ["nsenter", f"--net={self.namespace.path}"] if self.namespace else []
        return [*entering, *super().command_line(*arguments)]

    def environment(self, **variables: str) -> dict[str, str]:
        own = {
            "WARREN_DATA_DIR": str(self.data_dir),
            "WARREN_ROLE": self.role,
            "WARREN_LISTEN": "{}:{}".format(*self.api_address),
            "WARREN_CLUSTER_LISTEN": self.cluster_address,
            **self.cluster.variables_for(self),
            **self.overrides,
        }
        environment = self.cluster.environment(**{k: v for k, v in own.items() if v} | variables)
        # The object store is not behind any proxy that the host or a test has.
        direct = [environment.pop(name, "") for name in ("NO_PROXY", "no_proxy")]
        return environment | {"NO_PROXY": ",".join(filter(None, [*direct, HUB, "127.0.0.1"]))}

    def give_kernel(self, backup: Path = SEED) -> None:
        """A data directory with no checkpoint, which needs no download."""
        shutil.copytree(backup / "guest", self.data_dir / "guest")
        shutil.copy(backup / "format", self.data_dir)

    @property
    def has_standbys(self) -> bool:
        return self.cluster.has_standbys

    def column(self, query: str) -> list[str]:
        return self.cluster.column(query)

    def destroy(self) -> None:
        self.cluster_port.close()
        super().destroy()


class Cluster(Server):
    # False for tests whose mocks are in the namespace that they run in, and must be reached.
    has_own_machines = True
    lease_s = 30

    def __init__(self) -> None:
        super().__init__()
        self._cleanup = ExitStack()
        self.controls = [Part(self, "control", number) for number in (1, 2)]
        self.nodes = [Part(self, "node", number) for number in (1, 2)]
        self.join_token, self.cluster_key = secrets.token_hex(32), secrets.token_hex(32)
        # Where the command line finds the admin key.
        self.data_dir = self.controls[0].data_dir
        self._addresses: dict[Service, str] = {}

    @property
    def parts(self) -> list[Part]:
        return self.controls + self.nodes

    @property
    def pid(self) -> int:
        return self.controls[0].pid

    @property
    def running(self) -> bool:
        return all(part.running for part in self.parts)

    def environment(self, **variables: str) -> dict[str, str]:
        own = {"WARREN_URL": self.url, "WARREN_PUBLIC_URL": self.url}
        if (self.data_dir / "admin.key").exists():
            own["WARREN_API_KEY"] = self.admin.key
        return super().environment(**own | variables)

    def variables_for(self, part: Part) -> dict[str, str]:
        shared = {
            "WARREN_JOIN_TOKEN": self.join_token,
            "AWS_ENDPOINT": f"http://{self._addresses[self.objects]}",
            "AWS_ALLOW_HTTP": "true",
            **self.objects.credentials,
        }
        if part.role == "node":
            (self.home / "volumes").mkdir(exist_ok=True)
            return shared | {
                "WARREN_VOLUMES_DIR": str(self.home / "volumes"),
                "WARREN_JOIN": ",".join(control.cluster_address for control in self.controls),
                "WARREN_NODE_NAME": part.name,
                "WARREN_ALLOW_EMULATION_BEYOND_LOOPBACK": "true",
            }
        return shared | {
            "WARREN_DATABASE_URL": f"postgres://warren@{self._addresses[self.database]}/postgres",
            "WARREN_CLUSTER_KEY": self.cluster_key,
            "WARREN_OBJECT_STORE": "s3://warren/objects",
            "WARREN_OBJECT_RETENTION_S": "2",
            "WARREN_LEASE_S": str(self.lease_s),
        }

    def restore(self, backup: Path = SEED) -> "Cluster":
        self._make_network()
        self.objects.launch()
        self.database.start()
        first, second = self.nodes
        first.restore(backup)
        settings = first.environment(**self.variables_for(self.controls[0]))
        first.cli("import", env=settings)
        second.give_kernel(backup)
        second._built_in_layers = first._built_in_layers
        self.objects.start()
        return self

    def _make_network(self) -> None:
        cleanup = self._cleanup
        # For the database's own user.
        self.home.chmod(0o755)
        with unshared("net"):
            self.hub = cleanup.enter_context(closing(Namespace("net")))
            shell(f"ip link add hub up type bridge; ip address add {HUB}/24 dev hub")
            self.database = cleanup.enter_context(closing(Postgres(self.home / "postgres")))
            self.objects = cleanup.enter_context(closing(SeaweedFs(self.home / "seaweedfs")))

        for service in (self.database, self.objects):
            self._addresses[service] = f"{HUB}:{service.port}"
            if not self.has_own_machines:
                port = cleanup.enter_context(reserve_port())
                self._addresses[service] = f"127.0.0.1:{port.getsockname()[1]}"
                with self.hub.entered():
                    cleanup.callback(Forwarder(port, [(HUB, service.port)]).close)
        with ExitStack() as inside:
            if self.has_own_machines:
                for number, part in enumerate(self.parts, 11):
                    self._give_machine(part, f"10.77.0.{number}")
                inside.enter_context(self.hub.entered())
            targets = [control.api_address for control in self.controls]
            cleanup.callback(Forwarder(self._port, targets).close)

    def _give_machine(self, part: Part, ip: str) -> None:
        with unshared("net"):
            part.namespace, part.ip = self._cleanup.enter_context(closing(Namespace("net"))), ip
            shell(f"""
                ip link add wire type veth peer name {part.name} netns {self.hub.path}
                ip address add {ip}/24 dev wire
                ip link set wire up
            """)
        with self.hub.entered():
            shell(f"ip link set {part.name} master hub up")

    def start(self, *flags: str) -> "Cluster":
        """Starts whatever is not running. Returns once both nodes could launch the templates."""
        self.flags = flags
        self.database.start()
        self.objects.start()
        for group in (self.controls, self.nodes):
            stopped = [part for part in group if not part.running]
            for part in stopped:
                part.launch(*flags)
            for part in stopped:
                part.wait_until_ready()
        self.wait_until_replicated()
        return self

    def wait_until_replicated(self) -> None:
        waiting = "SELECT id FROM checkpoints WHERE replicated = 0"
        wait_until(lambda: not self.column(waiting), "every checkpoint is replicated")

    def stop(self, how: signal.Signals = signal.SIGTERM) -> int:
        """Nodes go first, since they need control in order to drain."""
        return max((part.stop(how) for part in reversed(self.parts) if part.running), default=0)

    def kill_with_its_vms(self) -> None:
        for part in self.parts:
            part.kill_with_its_vms()

    def clear_cache(self) -> None:
        for node in self.nodes:
            node.clear_cache()

    @contextmanager
    def cut_off(self, part: Part) -> Iterator[None]:
        """Its packets vanish, and no connection is closed."""
        with self.hub.entered():
            shell(f"ip link set {part.name} nomaster")
        try:
            yield
        finally:
            with self.hub.entered():
                shell(f"ip link set {part.name} master hub")

    def restart_losing(self, node: Part, loses: Callable[[bytes], bool]) -> None:
        """Until its next start, those of the node's requests to the object store get no answer."""
        with self.hub.entered():
            port = self._cleanup.enter_context(socket.create_server((HUB, 0)))
            self._cleanup.callback(Forwarder(port, [(HUB, self.objects.port)], loses).close)
        node.stop(signal.SIGQUIT)
        node.overrides = {"AWS_ENDPOINT": f"http://{HUB}:{port.getsockname()[1]}"}
        try:
            node.start()
        finally:
            node.overrides = {}

    def through(self, control: Part, api: Api) -> Api:
        """A client with the same key, which reaches only one replica."""
        port = self._cleanup.enter_context(reserve_port())
        with self.hub.entered():
            self._cleanup.callback(Forwarder(port, [control.api_address]).close)
        return Api(f"http://127.0.0.1:{port.getsockname()[1]}", api.key)

    def node_of(self, sandbox: Sandbox) -> Part:
        name = sandbox.info()["node"]
        return next(node for node in self.nodes if node.name == name)

    def other_than(self, node: Part) -> Part:
        return next(other for other in self.nodes if other is not node)

    def states(self) -> dict[str, str]:
        return {node["name"]: node["state"] for node in self.admin.items("/v1/nodes")}

    def column(self, query: str) -> list[str]:
        return self.database.column(query)

    def _note_vms(self) -> list[str]:
        return [id for node in self.nodes for id in node._note_vms()]

    def vms(self) -> list[host.Vm]:
        return [vm for node in self.nodes for vm in node.vms()]

    def vmm_processes(self) -> list[int]:
        return [pid for node in self.nodes for pid in node.vmm_processes()]

    def pagers(self) -> list[int]:
        return [pid for node in self.nodes for pid in node.pagers()]

    def leaks(self) -> list[str]:
        # A built-in template needs the layers that its Dockerfile's steps left beneath it.
        needed = """WITH RECURSIVE chain AS (SELECT * FROM objects WHERE dead = 0
            UNION SELECT o.* FROM objects o JOIN chain c ON o.name IN (c.parent, c.disk))
            SELECT key FROM chain UNION SELECT key FROM uploads"""
        # What was cut off on its way in is kept for a day.
        needed += " UNION SELECT key FROM loose_objects WHERE arriving = 1"
        strays = self.objects.keys() - set(self.column(needed))
        on_nodes = [f"{node.name}: {leak}" for node in self.nodes for leak in node.leaks()]
        return on_nodes + [f"object {key}" for key in strays]

    def destroy(self) -> None:
        with self._cleanup:
            for part in self.parts:
                part.destroy()
        self._port.close()
        shutil.rmtree(self.home)
