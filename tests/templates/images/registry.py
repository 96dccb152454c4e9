"""Debian's docker-registry on loopback."""

import json
import re
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .layouts import Layout

USERNAME = "ada"
PASSWORD = "correct-horse"
PASSWORD_BCRYPT = "$2y$04$lyOJ8XvDY7deEsCWPfWuo.CozOS2tJoxzzOwAqGFx25pc0zDMFad2"


@dataclass
class Registry:
    address: str
    log: Path

    def push(self, layout: Layout, tag: str, *options: str) -> str:
        """Returns the image's name."""
        name = f"{self.address}/test/{tag}:latest"
        login = f"--dest-creds={USERNAME}:{PASSWORD}"
        layout.copy(tag, f"docker://{name}", "--all", "--dest-tls-verify=false", login, *options)
        return name


@contextmanager
def registry(
    folder: Path, *, authenticated: bool = False, among: Any = None, port: int = 5000
) -> Iterator[Registry]:
    """Registries that are given the same folder serve the same images.

    With a lab's `Internet` for `among`, it is one of those mocks, and serves HTTPS on `port`.
    """
    folder.mkdir(exist_ok=True)
    config: dict[str, object] = {
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": str(folder / "storage")}},
        "http": {"addr": "127.0.0.1:0"},
    }
    if among:
        tls = dict.fromkeys(("certificate", "key"), str(among.certificate))
        config["http"] = {"addr": f"0.0.0.0:{port}", "tls": tls}
    if authenticated:
        (folder / "htpasswd").write_text(f"{USERNAME}:{PASSWORD_BCRYPT}\n")
        config["auth"] = {"htpasswd": {"realm": "test", "path": str(folder / "htpasswd")}}
    file = folder / ("private.yml" if authenticated else "public.yml")
    file.write_text(json.dumps(config))
    log = file.with_suffix(".log")
    with log.open("w") as output, among.among_mocks() if among else nullcontext():
        process = subprocess.Popen(["docker-registry", "serve", file], stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + 60
        while not (found := re.search(r"listening on (\S+:\d+)", log.read_text())):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"the registry did not start: {log.read_text()}")
            time.sleep(0.02)
        yield Registry(found[1], log)
    finally:
        process.kill()
        process.wait()
