"""The asynchronous client. All of `sync` but its `runtime` is generated from these files."""
