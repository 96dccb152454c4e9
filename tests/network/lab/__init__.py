"""A server, a mock internet for it to reach, and a guest to reach it from."""

from .guest import Guest, marker
from .internet import Internet
from .server import LabServer

__all__ = ["Guest", "Internet", "LabServer", "marker"]
