"""A TCP load balancer, by which the tests reach into a cluster's namespaces."""

import itertools
import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress

Address = tuple[str, int]


class Forwarder:
    """Gives each connection to the next target that takes it.

    It dials from the namespace that the calling thread is in, wherever `listener` was made. What a
    client sends is lost if `loses` says so.
    """

    def __init__(
        self,
        listener: socket.socket,
        targets: Sequence[Address],
        loses: Callable[[bytes], bool] | None = None,
    ) -> None:
        self._listener, self._targets, self._loses = listener, targets, loses
        self._turns = itertools.count()
        listener.listen(512)
        self._thread = threading.Thread(target=self._accept, daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._thread.join()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=(client,), daemon=True).start()

    def _serve(self, client: socket.socket) -> None:
        first = next(self._turns)
        with client:
            for turn in range(first, first + len(self._targets)):
                try:
                    server = socket.create_connection(self._targets[turn % len(self._targets)])
                except OSError:
                    continue
                with server:
                    back = threading.Thread(target=_copy, args=(server, client), daemon=True)
                    back.start()
                    _copy(client, server, self._loses)
                    return back.join()


def _copy(
    source: socket.socket, sink: socket.socket, loses: Callable[[bytes], bool] | None = None
) -> None:
    with suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(1 << 18):
            if not (loses and loses(data)):
                sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_WR)
