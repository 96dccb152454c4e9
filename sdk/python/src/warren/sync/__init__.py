"""The synchronous client. All of it but `runtime` is generated from `aio`."""
