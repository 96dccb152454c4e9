"""A site on a guest's loopback. It answers each request with the request itself, and prints it.

A WebSocket gets the request as its first message, and then its own short messages back. A request
with `Answer-Early: STATUS` gets that status before its body is read. One with `Redirect-To: PATH`
is sent there, by a URL that is made from its `Host`.
"""

import base64
import hashlib
import socket
import sys
import threading

WEBSOCKET_GUID = b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
TEXT, CLOSE = 0x81, 0x88


def serve(peer):
    with peer, peer.makefile("rb") as stream:
        head = b"".join(iter(lambda: stream.readline() or b"\r\n", b"\r\n"))
        lines = (line.partition(b": ") for line in head.splitlines())
        fields = {name.lower(): value for name, _, value in lines}
        if status := fields.get(b"answer-early"):
            peer.sendall(b"HTTP/1.1 %b Early\r\nContent-Length: 0\r\n\r\n" % status)
            return stream.read(int(fields[b"content-length"]))
        if path := fields.get(b"redirect-to"):
            redirect = b"HTTP/1.1 302 Found\r\nContent-Length: 0\r\nLocation: http://%b%b\r\n\r\n"
            return peer.sendall(redirect % (fields[b"host"], path))
        request = head + b"\r\n" + stream.read(int(fields.get(b"content-length", 0)))
        print(request[:2000], flush=True)
        if key := fields.get(b"sec-websocket-key"):
            return serve_websocket(peer, stream, key, request)
        head = b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: %d\r\n\r\n"
        peer.sendall(head % len(request) + request)


def serve_websocket(peer, stream, key, request):
    accept = base64.b64encode(hashlib.sha1(key + WEBSOCKET_GUID).digest())
    peer.sendall(
        b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
        b"Sec-WebSocket-Accept: %b\r\n\r\n" % accept
    )
    peer.sendall(bytes([TEXT, 126]) + len(request).to_bytes(2) + request)
    while header := stream.read(6):
        kind, length, mask = header[0], header[1] & 127, header[2:]
        message = bytes(byte ^ mask[at % 4] for at, byte in enumerate(stream.read(length)))
        peer.sendall(bytes([kind, length]) + message)
        if kind == CLOSE:
            return


if __name__ == "__main__":
    listener = socket.create_server(("127.0.0.1", int(sys.argv[1])))
    print("ready", flush=True)
    while True:
        threading.Thread(target=serve, args=(listener.accept()[0],)).start()
