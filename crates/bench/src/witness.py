"""A workload that holds a heap, and shows the host when it is running. See witness.rs."""

import os
import select
import socket
import sys
from contextlib import suppress

MIB = 1 << 20
PAGE = 4096
TICK_SECONDS = 0.002

port, heap_mib = map(int, sys.argv[1:])
noise = memoryview(os.urandom(2 * MIB))
heap = bytearray(heap_mib * MIB)
changes = 0


def change_heap() -> None:
    """Every page gets new bytes, which do not compress."""
    global changes
    changes += 1
    for mib in range(heap_mib):
        heap[mib * MIB : (mib + 1) * MIB] = noise[changes + mib :][:MIB]


def serve(host: socket.socket) -> None:
    host.send(b"!")
    while order := host.recv(1):
        if order == b"c":
            change_heap()
        if order == b"r":
            sum(heap[::PAGE])
        while order == b"t" and not select.select([host], [], [], TICK_SECONDS)[0]:
            host.send(b".")
        if order != b"t":
            host.send(b"!")


change_heap()
listener = socket.create_server(("", port))
listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
while True:
    with suppress(OSError), listener.accept()[0] as connection:
        serve(connection)
