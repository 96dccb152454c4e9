"""Container images and registries for tests, made with umoci, skopeo and docker-registry."""

from .layouts import Layout, member
from .registry import PASSWORD, USERNAME, Registry, registry
from .trees import describe_tree

__all__ = [
    "PASSWORD",
    "USERNAME",
    "Layout",
    "Registry",
    "describe_tree",
    "member",
    "registry",
]
