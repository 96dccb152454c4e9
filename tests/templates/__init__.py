"""Templates from images, Dockerfiles and checkpoints."""
