"""A server that trusts the mocks' authority, and has none of the host's network settings."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager

from harness import Deployment

from .internet import Internet

DOMAIN = "ports.example.com"
HOSTS_OWN = ("SSL_CERT_", "PIP_", "NPM_", "UV_")
# How an operator names files that the host needs in order to run a VM.
VMM_SETTINGS = ("WARREN_KERNEL", "WARREN_FIRECRACKER")


class LabServer(Deployment):
    has_own_machines = False

    def __init__(self, internet: Internet) -> None:
        super().__init__()
        self._variables = {
            "SSL_CERT_FILE": str(internet.authority),
            "WARREN_DOMAIN": DOMAIN,
            # So that the search for a secret covers all that the server can say.
            "WARREN_LOG_LEVEL": "trace",
            **{name: os.environ[name] for name in VMM_SETTINGS if name in os.environ},
        }

    def environment(self, **variables: str) -> dict[str, str]:
        inherited = {
            name: value
            for name, value in super().environment().items()
            if not name.upper().startswith(HOSTS_OWN) and not name.upper().endswith("_PROXY")
        }
        return inherited | self._variables | variables

    def restart(self, *flags: str) -> None:
        """Its VMs run on."""
        self.stop(signal.SIGQUIT)
        self.start(*flags)

    @contextmanager
    def restarted_with(self, *flags: str, **variables: str) -> Iterator[None]:
        usual = self._variables
        self._variables = usual | variables
        try:
            self.restart(*flags)
            yield
        finally:
            self._variables = usual
            self.restart()
