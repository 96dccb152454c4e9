"""Templates from images, Dockerfiles and checkpoints."""

from harness import MEMORY_MIB

BUILD = ("template", "build", "--memory-mib", MEMORY_MIB)
