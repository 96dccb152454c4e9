"""Real gRPC and WebSocket servers with TLS. Each answers a message with that message and the
caller's credential, and prints the credential.

Usage: streaming_sites.py CERTIFICATE_AND_KEY GRPC_PORT WEBSOCKET_PORT
"""

import ssl
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
from websockets.sync.server import serve


def echo_grpc(messages, call):
    credential = dict(call.invocation_metadata())["authorization"]
    print(credential, flush=True)
    call.set_trailing_metadata([("seen", credential)])
    for message in messages:
        yield message + b" " + credential.encode()


def echo_websocket(peer):
    credential = peer.request.headers["authorization"]
    print(credential, flush=True)
    for message in peer:
        peer.send(f"{message} {credential}")


def main(certificate, grpc_port, websocket_port):
    methods = {"Echo": grpc.stream_stream_rpc_method_handler(echo_grpc)}
    service = grpc.method_handlers_generic_handler("example.Mock", methods)
    server = grpc.server(ThreadPoolExecutor(), [service])
    pem = Path(certificate).read_bytes()
    server.add_secure_port(f"0.0.0.0:{grpc_port}", grpc.ssl_server_credentials([(pem, pem)]))
    server.start()

    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate)
    with serve(echo_websocket, "0.0.0.0", int(websocket_port), ssl=tls) as websockets:
        print("ready", flush=True)
        websockets.serve_forever()


if __name__ == "__main__":
    main(*sys.argv[1:])
