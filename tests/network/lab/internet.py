"""A mock internet, which is all that the calling thread and its children can reach while it lasts.

    the server's namespace                  the mocks' namespace
    HOST, 127.0.0.1        <-- veth -->     SITE, ELSEWHERE, NAME_SERVER, PROXY, PRIVATE

Both are new, and neither has another interface or a default route. The public addresses are from
the ranges for documentation, which the gateway takes for the internet.
"""

import socket
import ssl
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from pathlib import Path

from harness import BINARY, SEED
from harness.namespaces import Namespace, let_go_of_stores, shell, unshared

from . import resolver, site
from .journal import Journal
from .pages import Pages

HOST = "198.51.100.1"
ROUTER = "198.51.100.2"
# Every name leads here, unless `Internet.address_of` says otherwise.
SITE = "203.0.113.10"
ELSEWHERE = "203.0.113.66"
NAME_SERVER = "203.0.113.53"
PROXY = "203.0.113.80"
PRIVATE = "10.0.0.10"

TCP_PORTS = (53, 80, 443, 8080)
UDP_PORTS = (53, 443)
# The gateway has rules for names under amazonaws.com. Here those too lead only to the mocks.
AWS_DOMAINS = ("", "s3.", "us-east-1.", "compute-1.", "execute-api.us-east-1.", "us-east-1.elb.")
DOMAINS = ("example.com", "example.net", *(f"{start}amazonaws.com" for start in AWS_DOMAINS))
CERTIFIED = ",".join(f"DNS:*.{domain}" for domain in DOMAINS)


class Internet:
    """Sites listen on every address of both namespaces, so whatever leaks out is noted."""

    def __init__(self, cleanup: ExitStack) -> None:
        self._cleanup = cleanup
        self.folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="warren-")))
        self.authority = self.folder / "authority.pem"
        # With its key.
        self.certificate = self.folder / "site.pem"
        self.journal = Journal()
        self.pages = Pages(self.folder / "git")
        self.address_of: dict[str, str] = {}
        self._tls = self._make_certificates()

        self._real = [cleanup.enter_context(closing(Namespace(kind))) for kind in ("net", "mnt")]
        with unshared("net"):
            self._mocks = cleanup.enter_context(closing(Namespace("net")))
        cleanup.enter_context(unshared("net"))
        cleanup.enter_context(unshared("mnt"))
        let_go_of_stores(but_for=(self.folder, BINARY, SEED, Path(__file__)))
        self._connect_namespaces()
        self._replace_resolver()
        self._listen()
        with self._mocks.entered():
            self._listen()

    def reset(self) -> None:
        self.journal.arrivals.clear()
        self.address_of.clear()

    @contextmanager
    def running(self, *command: str | Path) -> Iterator["subprocess.Popen[str]"]:
        """A real server among the mocks."""
        with self._mocks.entered():
            process = subprocess.Popen(command, cwd="/", stdout=subprocess.PIPE, text=True)
        with process:
            try:
                yield process
            finally:
                process.terminate()

    def among_mocks(self) -> AbstractContextManager[None]:
        """Sockets, threads and processes that the block makes are in the mocks' namespace."""
        return self._mocks.entered()

    @contextmanager
    def listening(self, port: int, take_one: Callable[[socket.socket], None]) -> Iterator[None]:
        """Another port of the mocks. `take_one` accepts one connection from the listener."""
        with ExitStack() as cleanup:
            with self.among_mocks():
                self._serve(socket.create_server(("", port)), take_one, cleanup)
            yield

    def on_real_host(self, *command: str | Path, env: dict[str, str] | None = None) -> None:
        """Runs a command outside the lab, to fetch something from the host's package mirror."""
        net, mount = (namespace.path for namespace in self._real)
        entering = ["nsenter", f"--net={net}", f"--mount={mount}"]
        subprocess.run([*entering, *command], check=True, env=env, stdin=subprocess.DEVNULL)

    def _make_certificates(self) -> ssl.SSLContext:
        issue = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
        shell(f"""
            cd '{self.folder}'
            {issue} -subj '/CN=Mock authority' -keyout authority.key -out authority.pem
            {issue} -subj '/CN=Mock site' -keyout site.key -out site.pem \
                -CA authority.pem -CAkey authority.key \
                -addext basicConstraints=CA:FALSE -addext 'subjectAltName={CERTIFIED}'
            cat site.key >>site.pem
        """)
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(self.certificate)
        tls.set_alpn_protocols(["h2", "http/1.1"])
        tls.sni_callback = site.note_sni
        return tls

    def _connect_namespaces(self) -> None:
        shell(f"""
            ip link add to-mocks type veth peer name to-server netns {self._mocks.path}
            ip address add {HOST}/30 dev to-mocks
            ip link set to-mocks up
            ip route add 203.0.113.0/24 via {ROUTER}
            ip route add {PRIVATE} via {ROUTER}
        """)
        with self._mocks.entered():
            shell(f"""
                ip address add {ROUTER}/30 dev to-server
                ip link set to-server up
                for address in {SITE} {ELSEWHERE} {NAME_SERVER} {PROXY} {PRIVATE}; do
                    ip address add $address dev lo
                done
            """)

    def _replace_resolver(self) -> None:
        """nscd and systemd-resolved would carry a look-up out of the namespace."""
        files = {
            "resolv.conf": f"nameserver {NAME_SERVER}\n",
            "hosts": "127.0.0.1 localhost\n",
            "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\n",
        }
        for name, text in files.items():
            (self.folder / name).write_text(text)
            shell(f"mount --bind '{self.folder / name}' /etc/{name}")
        shell("test ! -d /var/run/nscd || mount -t tmpfs tmpfs /var/run/nscd")

    def _listen(self) -> None:
        for port in TCP_PORTS:
            self._serve(socket.create_server(("", port), backlog=512), self._accept, self._cleanup)
        for address in self._own_addresses():
            for port in UDP_PORTS:
                # Bound to one address, so that a reply comes from where the query went.
                listener = socket.socket(type=socket.SOCK_DGRAM)
                listener.bind((address, port))
                self._serve(listener, self._receive, self._cleanup)

    @staticmethod
    def _own_addresses() -> list[str]:
        table = subprocess.check_output(["ip", "-4", "-oneline", "address"], text=True)
        return [line.split()[3].split("/")[0] for line in table.splitlines()]

    @staticmethod
    def _serve(
        listener: socket.socket, take_one: Callable[[socket.socket], None], cleanup: ExitStack
    ) -> None:
        stopping = threading.Event()

        def loop() -> None:
            while not stopping.is_set():
                with suppress(OSError):
                    take_one(listener)

        def stop() -> None:
            stopping.set()
            # This wakes the thread, even where it also fails.
            with suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)
            thread.join()
            listener.close()

        thread = threading.Thread(target=loop, daemon=True)
        thread.start()
        cleanup.callback(stop)

    def _accept(self, listener: socket.socket) -> None:
        peer, _ = listener.accept()
        arguments = (peer, self.journal.note(*peer.getsockname()), self._tls, self.pages)
        threading.Thread(target=site.serve, args=arguments, daemon=True).start()

    def _receive(self, listener: socket.socket) -> None:
        datagram, sender = listener.recvfrom(4096)
        self.journal.note(*listener.getsockname(), datagram)
        if listener.getsockname() == (NAME_SERVER, 53):
            with suppress(IndexError, UnicodeError):
                listener.sendto(resolver.answer(datagram, self.address_of, SITE), sender)
