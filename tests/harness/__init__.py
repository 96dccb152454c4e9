"""Runs the real `warren` binary for the tests, talks to it as a user does, and looks at the host.

It must also work with Debian 12's httpx 0.23 and pytest 7.2, which the emulated KVM host has.
"""

from .api import MEMORY_MIB, Api, Refused, Sandbox, refused
from .cluster import Cluster
from .commands import Command, Event, Output
from .environment import BINARY, CLUSTER, EXAMPLES, MIB, SEED, VMM, patience, wait_until
from .host import Vm
from .server import Server

# What most tests run against.
Deployment = Cluster if CLUSTER else Server

__all__ = [
    "BINARY",
    "CLUSTER",
    "EXAMPLES",
    "MEMORY_MIB",
    "MIB",
    "SEED",
    "VMM",
    "Api",
    "Cluster",
    "Command",
    "Deployment",
    "Event",
    "Output",
    "Refused",
    "Sandbox",
    "Server",
    "Vm",
    "patience",
    "refused",
    "wait_until",
]
