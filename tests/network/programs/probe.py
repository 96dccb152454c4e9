"""The guest's root user. One process makes every probe, since Python is slow to start there.

It reads `[function, arguments, options]` from one FIFO and answers on another. It checks no
certificate, and keeps its connections and all that it has received in memory.
"""

import json
import os
import socket
import ssl
import struct
import subprocess
import sys
import traceback
import zlib
from contextlib import contextmanager, suppress

QUESTIONS = "/run/probe-questions"
ANSWERS = "/run/probe-answers"
ADDRESS = "198.19.255.254"
GATEWAY = "198.19.255.253"
# For an attempt whose packets are dropped, so that no answer will ever come.
SILENCE_SECONDS = 1

connections = {}
received = []


def resolve(name):
    return socket.gethostbyname(name)


def tls_context(protocols=("http/1.1",)):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(protocols)
    return context


def connect(host, port=443, tls=True, address=None, source=None):
    """`host` is the name for TLS. It is also what is dialled, unless there is an `address`."""
    peer = socket.socket()
    if source:
        peer.setsockopt(socket.SOL_IP, socket.IP_TRANSPARENT, 1)
        peer.bind((source, 0))
        if source != ADDRESS:
            peer.settimeout(SILENCE_SECONDS)
    peer.connect((address or host, port))
    return tls_context().wrap_socket(peer, server_hostname=host) if tls else peer


def head(host, target, method="GET", headers=(), body=""):
    lines = [f"{method} {target} HTTP/1.1", f"Host: {host}", f"Content-Length: {len(body)}"]
    return "\r\n".join([*lines, *headers, "", body]).encode()


def read_reply(peer):
    """Head and body, without chunking or compression."""
    with peer.makefile("rb") as stream:
        top = b"".join(iter(lambda: stream.readline() or b"\r\n", b"\r\n"))
        fields = dict(line.lower().partition(b": ")[::2] for line in top.splitlines())
        body = stream.read(int(fields.get(b"content-length", 0)))
        if b"transfer-encoding" in fields:
            while length := int(stream.readline(), 16):
                body += stream.read(length + 2)[:-2]
            stream.readline()
    if fields.get(b"content-encoding") == b"gzip":
        body = zlib.decompress(body, wbits=31)
    received.append(top + b"\r\n" + body)
    return received[-1].decode("latin-1")


def request(host, target, method="GET", headers=(), body="", named=None, **route):
    """`named` goes in the Host header in place of `host`."""
    with connect(host, **route) as peer:
        peer.sendall(head(named or host, target, method, headers, body))
        return read_reply(peer)


def hold(name, host, **route):
    connections[name] = connect(host, **route)


def request_on(name, host, target):
    connections[name].sendall(head(host, target))
    return read_reply(connections[name])


def send_on(name, text):
    connections[name].sendall(text.encode())


def echo_on(name, text):
    send_on(name, text)
    return connections[name].recv(4096).decode()


def hold_many(count, host, port):
    """Returns how many of the connections are answered."""
    address, answered = resolve(host), 0
    for number in range(count):
        with suppress(ConnectionError):
            hold(number, address, port=port, tls=False)
            answered += echo_on(number, "ECHO\n") == "ECHO\n"
    return answered


def close_all():
    while connections:
        connections.popitem()[1].close()


def datagram(address, port, text):
    """Returns once it is rejected or answered."""
    with socket.socket(type=socket.SOCK_DGRAM) as peer:
        peer.connect((address, port))
        peer.send(text.encode())
        return peer.recv(4096).decode("latin-1")


def dns_message(name, kind=1, answer=None, identifier=b"id"):
    question = b"".join(bytes([len(label)]) + label.encode() for label in name.split("."))
    question += struct.pack(">BHH", 0, kind, 1)
    if answer is None:
        return identifier + struct.pack(">5H", 0x0100, 1, 0, 0, 0) + question
    record = struct.pack(">HHHIH", 0xC00C, 1, 1, 3600, 4) + socket.inet_aton(answer)
    return identifier + struct.pack(">5H", 0x8180, 1, 1, 0, 0) + question + record


def query(server, name, kind, tcp):
    """Returns the reply's code."""
    message = dns_message(name, kind)
    with socket.socket(type=socket.SOCK_STREAM if tcp else socket.SOCK_DGRAM) as peer:
        peer.connect((server, 53))
        peer.send(struct.pack(">H", len(message)) + message if tcp else message)
        return peer.recv(4096)[5 if tcp else 3] & 15


def forge_replies(name, answer, servers):
    """Sends each server a reply that nobody asked for: as itself, as the others, and as us."""
    message = dns_message(name, answer=answer)
    with socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_RAW) as raw:
        for server in servers:
            for source in (ADDRESS, *servers):
                ends = socket.inet_aton(source) + socket.inet_aton(server)
                ip = struct.pack(">BBHIBBH", 0x45, 0, 0, 0, 64, socket.IPPROTO_UDP, 0) + ends
                udp = struct.pack(">4H", 53, 53, 8 + len(message), 0)
                raw.sendto(ip + udp + message, (server, 0))


@contextmanager
def replaced(path, text):
    with open(path) as file:
        before = file.read()
    try:
        with open(path, "w") as file:
            file.write(text)
        yield
    finally:
        with open(path, "w") as file:
            file.write(before)


def request_after_forged_reply(host, target, answer, servers):
    """The gateway is sent the forgery, and the guest's own resolver is made to believe it."""
    forge_replies(host, answer, servers)
    with socket.socket(type=socket.SOCK_DGRAM) as forger:
        forger.bind(("127.0.0.1", 53))
        with replaced("/etc/resolv.conf", "nameserver 127.0.0.1\n"):
            lookup = subprocess.Popen(["getent", "ahostsv4", host], stdout=subprocess.PIPE)
            asked, asker = forger.recvfrom(512)
            forger.sendto(dns_message(host, answer=answer, identifier=asked[:2]), asker)
            believed = lookup.communicate()[0].split()[0].decode()
    assert believed == answer
    return request(host, target, address=believed)


def request_after_editing_hosts(host, target, answer):
    with replaced("/etc/hosts", f"{answer} {host}\n"):
        assert resolve(host) == answer
        return request(host, target)


def request_with_split_hello(host, target, padding, record_bytes, segment_bytes):
    """Returns the size of the ClientHello, and the reply's first line."""
    incoming, outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
    protocols = ["http/1.1", *(f"{number:0199}" for number in range(padding // 200))]
    tls = tls_context(protocols).wrap_bio(incoming, outgoing, server_hostname=host)
    with suppress(ssl.SSLWantReadError):
        tls.do_handshake()
    hello = b""
    while header := outgoing.read(5):
        hello += outgoing.read(int.from_bytes(header[3:]))
    pieces = [hello[at : at + record_bytes] for at in range(0, len(hello), record_bytes)]
    records = b"".join(b"\x16\x03\x01" + len(piece).to_bytes(2) + piece for piece in pieces)

    def finish(step):
        while True:
            try:
                return step()
            except ssl.SSLWantReadError:
                peer.sendall(outgoing.read())
                data = peer.recv(1 << 16)
                incoming.write(data) if data else incoming.write_eof()

    with connect(host, tls=False) as peer:
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for at in range(0, len(records), segment_bytes):
            peer.sendall(records[at : at + segment_bytes])
        finish(tls.do_handshake)
        tls.write(head(host, target))
        return len(hello), finish(tls.read).decode().splitlines()[0]


def save_received(path):
    with open(path, "wb") as file:
        file.write(b"\n".join(received))
        file.flush()
        os.fsync(file.fileno())


def answer(action, arguments, options):
    try:
        return {"result": globals()[action](*arguments, **options)}
    except OSError as error:
        return {"result": f"error: {error!r}"}
    except Exception:
        return {"bug": traceback.format_exc()}


def main():
    socket.setdefaulttimeout(float(sys.argv[1]))
    os.mkfifo(QUESTIONS)
    os.mkfifo(ANSWERS)
    print("ready", flush=True)
    while True:
        with open(QUESTIONS) as questions:
            question = json.load(questions)
        reply = answer(*question)
        with open(ANSWERS, "w") as answers:
            json.dump(reply, answers)


if __name__ == "__main__":
    main()
