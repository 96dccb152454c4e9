"""The built-in templates that run whole stacks: `docker` and `desktop`."""
