"""The HTTP API itself, apart from what it does to sandboxes."""
