"""An AWS key for the gateway to sign with, and a real S3 server that checks signatures."""

import secrets
import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from harness.services import SeaweedFs

from .guest import Guest, marker
from .internet import Internet
from .journal import Request

REGION = "us-east-1"
PLACEHOLDER = "warren-placeholder-AWS_ACCESS_KEY_ID"


def new_secret() -> str:
    """With the punctuation of a real one, which escaping changes."""
    return f"{secrets.token_hex(10)}/+{secrets.token_hex(10)}="


def placeholder_signature(service: str) -> str:
    """The header of a client that has the guest's placeholders. The gateway reads only its form."""
    scope = f"{PLACEHOLDER}/20260101/{REGION}/{service}/aws4_request"
    fields = f"Credential={scope}, SignedHeaders=host, Signature={'0' * 64}"
    return f"Authorization: AWS4-HMAC-SHA256 {fields}"


class Account:
    """A temporary key, whose parts are set as secrets of the guest's project."""

    key_id = "ASIAEXAMPLE"

    def __init__(self, guest: Guest) -> None:
        self.secret, self.token = new_secret(), new_secret()
        guest.set_secret("aws", self.secret)
        guest.set_secret("aws-session", self.token)

    def rule(self, host: str, *services: str) -> dict[str, Any]:
        key = {"access_key_id": self.key_id, "secret": "aws", "session_token": "aws-session"}
        return {"host": host, "aws": {**key, "services": services}}

    def has_signed(self, request: Request) -> bool:
        """Whether the request names this key and has its token. The signature is not checked."""
        names_key = f"Credential={self.key_id}/" in request.headers.get("authorization", "")
        return names_key and request.headers.get("x-amz-security-token") == self.token


class S3(SeaweedFs):
    """Has one bucket, `warren`."""

    address = "s3.example.com:9443"

    def __init__(self, internet: Internet) -> None:
        super().__init__(internet.folder / marker())
        # Its folder is its /tmp. The mocks have the volume server's usual port.
        shutil.copy(internet.certificate, self.folder / "site.pem")
        self._command += ["-s3.cert.file=/tmp/site.pem", "-s3.key.file=/tmp/site.pem"]
        self._command += ["-s3.port.https=9443", "-volume.port=8081"]

    def permit(self, guest: Guest, secret: str | None = None) -> None:
        guest.set_secret("s3", secret or self.credentials["AWS_SECRET_ACCESS_KEY"])
        key = {"access_key_id": self.credentials["AWS_ACCESS_KEY_ID"], "secret": "s3"}
        rule = {"host": self.address, "aws": {**key, "services": ["s3"]}}
        guest.set_policy(allow=[self.address], inject=[rule])


@contextmanager
def running_s3(internet: Internet) -> Iterator[S3]:
    with internet.among_mocks():
        server = S3(internet)
    with closing(server):
        server.start()
        yield server
