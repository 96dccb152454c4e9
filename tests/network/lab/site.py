"""Serves one connection to a mock site, as leniently as it can: on any port, with or without TLS,
in HTTP/1 or HTTP/2, for any host. All that it reads goes into the journal first.
"""

import io
import socket
import ssl
import threading
from contextlib import suppress
from http.client import parse_headers

import h2.config
import h2.connection
import h2.events

from .journal import Arrival, Request
from .pages import Pages

TLS_HANDSHAKE = b"\x16"
# A connection that opens with this is not HTTP. All that it sends is sent back.
ECHO_GREETING = b"ECHO\n"


class Recorded(io.RawIOBase):
    def __init__(self, peer: socket.socket, arrival: Arrival) -> None:
        self.peer, self.arrival = peer, arrival

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:
        count = self.peer.recv_into(buffer)
        self.arrival.received += buffer[:count]
        return count


def serve(peer: socket.socket, arrival: Arrival, tls: ssl.SSLContext, pages: Pages) -> None:
    try:
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if peer.recv(1, socket.MSG_PEEK) == TLS_HANDSHAKE:
            peer = tls.wrap_socket(peer, server_side=True, do_handshake_on_connect=False)
            peer.arrival = arrival
            peer.do_handshake()
        reader = io.BufferedReader(Recorded(peer, arrival))
        if reader.peek(1).startswith(ECHO_GREETING):
            while data := reader.read1():
                peer.sendall(data)
        elif reader.peek(1).startswith(b"PRI * HTTP/2"):
            _serve_http2(peer, reader, arrival, pages)
        else:
            _serve_http1(peer, reader, arrival, pages)
    except OSError:
        pass  # Many a test has the gateway reset the connection.
    finally:
        peer.close()


def note_sni(peer: ssl.SSLSocket, name: str | None, _: ssl.SSLContext) -> None:
    peer.arrival.sni = name
    peer.arrival.received += f"{name}\n".encode()


def _serve_http1(
    peer: socket.socket, reader: io.BufferedReader, arrival: Arrival, pages: Pages
) -> None:
    while len(words := reader.readline().decode("latin-1").split()) == 3:
        fields = parse_headers(reader)
        headers = {name.lower(): ", ".join(fields.get_all(name)) for name in fields}
        request = Request(words[0], words[1], headers)
        arrival.requests.append(request)
        if request.method == "CONNECT":
            return _tunnel(peer, request.target)
        if headers.get("transfer-encoding") == "chunked":
            request.body = _read_chunks(reader)
        else:
            request.body = reader.read(int(headers.get("content-length", 0)))

        response = pages.respond(request)
        lines = [f"{name}: {value}" for name, value in response.headers.items()]
        head = [f"HTTP/1.1 {response.status} Mock", "transfer-encoding: chunked", *lines]
        peer.sendall("\r\n".join([*head, "", ""]).encode())
        for chunk in filter(None, response.body):
            peer.sendall(b"%x\r\n%b\r\n" % (len(chunk), chunk))
        peer.sendall(b"0\r\n\r\n")
        if response.headers.get("connection") == "close":
            return


def _read_chunks(reader: io.BufferedReader) -> bytes:
    chunks = []
    try:
        while length := int(reader.readline().partition(b";")[0], 16):
            chunks.append(reader.read(length + 2)[:length])
    except ValueError:
        raise ConnectionError("the body is cut off") from None
    parse_headers(reader)  # Its trailers.
    return b"".join(chunks)


def _serve_http2(
    peer: socket.socket, reader: io.BufferedReader, arrival: Arrival, pages: Pages
) -> None:
    """A response must fit in the first flow-control window."""
    settings = h2.config.H2Configuration(
        client_side=False, header_encoding="latin-1", validate_inbound_headers=False
    )
    http2 = h2.connection.H2Connection(settings)
    http2.initiate_connection()
    requests = {}
    while data := reader.read1():
        for event in http2.receive_data(data):
            if isinstance(event, h2.events.RequestReceived):
                arrival.received += repr(event.headers).encode()
                headers = dict(event.headers)
                headers.setdefault("host", headers.get(":authority", ""))
                request = Request(headers[":method"], headers[":path"], headers, version="HTTP/2")
                requests[event.stream_id] = request
                arrival.requests.append(request)
            elif isinstance(event, h2.events.DataReceived):
                requests[event.stream_id].body += event.data
                http2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
            elif isinstance(event, h2.events.StreamEnded):
                response = pages.respond(requests.pop(event.stream_id))
                status = (":status", str(response.status))
                http2.send_headers(event.stream_id, [status, *response.headers.items()])
                for chunk in response.body:
                    http2.send_data(event.stream_id, chunk)
                http2.end_stream(event.stream_id)
        peer.sendall(http2.data_to_send())


def _tunnel(peer: socket.socket, target: str) -> None:
    """As an operator's proxy does, except that every name leads to the proxy's own address."""

    def copy(source: socket.socket, sink: socket.socket) -> None:
        with suppress(OSError):
            while data := source.recv(1 << 16):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    with socket.create_connection((peer.getsockname()[0], int(target.split(":")[1]))) as site:
        peer.sendall(b"HTTP/1.1 200 Connected\r\n\r\n")
        threading.Thread(target=copy, args=(site, peer), daemon=True).start()
        copy(peer, site)
