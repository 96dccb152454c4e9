"""A web server on loopback, so that a sandbox has something outside to write to."""

import shlex
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

POST = """
import socket, sys
peer = socket.create_connection(("localhost", int(sys.argv[1])))
head = "POST %s HTTP/1.1\\r\\nHost: localhost:%s\\r\\n\\r\\n" % (sys.argv[2], sys.argv[1])
peer.sendall(head.encode())
assert b" 204 " in (reply := peer.recv(4096)), reply
"""


class Accept(BaseHTTPRequestHandler):
    def do_POST(self):
        self.send_response(204)
        self.end_headers()


class Webhook:
    def __init__(self, api):
        self._api = api
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Accept)
        self.host = f"localhost:{self._server.server_port}"

    def __enter__(self):
        Thread(target=self._server.serve_forever).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def create_sandbox(self):
        sandbox = self._api.create(network={"allow": [self.host]}, checkpoint_interval_s=0)
        # Without its own entry for localhost, the guest asks the gateway.
        prepare = 'sed -i /localhost/d /etc/hosts; printf %s "$1" >/opt/post.py'
        sandbox.run("sh", "-ec", prepare, "sh", POST, user="root")
        return sandbox

    def command(self, path):
        """For the guest's shell."""
        return f"python3 -S /opt/post.py {self._server.server_port} {shlex.quote(path)}"
