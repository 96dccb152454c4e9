"""An image of this host's own PostgreSQL, curl and busybox, so that no registry is needed."""

import re
from pathlib import Path

from templates.images.layouts import Layout, busybox_layer, member, run

START = b"""#!/bin/sh
[ -d /srv/data ] || initdb --no-sync --no-locale --auth trust /srv/data
echo 'host all all all trust' >>/srv/data/pg_hba.conf
exec postgres -D /srv/data -c listen_addresses='*' -k /tmp -c jit=off
"""


def add_postgres(layout: Layout) -> None:
    """Under the tag `postgres`."""
    home = max(Path("/usr/lib/postgresql").iterdir(), key=lambda it: int(it.name))
    programs = [home / "bin" / name for name in ("initdb", "pg_isready", "postgres", "psql")]
    programs += [Path("/usr/bin/curl"), home / "lib/plpgsql.so", home / "lib/dict_snowball.so"]
    libraries = set(map(Path, re.findall(r"(/\S+) \(0x", run("ldd", *programs))))
    shared = Path("/usr/share/postgresql", home.name)
    data = [it for it in shared.rglob("*") if it.is_file() and "man" not in it.parts]
    files = [member(str(it)[1:], it.read_bytes(), mode=0o755) for it in programs + data]
    files += [member(str(it)[1:], it.read_bytes(), mode=0o755) for it in sorted(libraries)]
    files.append(member("bin/start-postgres", START, mode=0o755))
    settings = [f"--config.env=PATH={home}/bin:/usr/bin:/bin", "--config.user=app"]
    settings += ["--config.env=PGDATABASE=postgres", "--config.cmd=start-postgres"]
    layout.add("postgres", [busybox_layer(), files], *settings)
