"""For the Rust tests: `serve FOLDER` until the input closes, or `describe FOLDER`."""

import sys
from pathlib import Path

from . import Layout, describe_tree, missing_tools, registry


def serve(folder: Path) -> None:
    if missing := missing_tools():
        print("missing", *missing)
        return
    layout = Layout(folder / "layout")
    layout.unpack("nasty", folder / "umoci")
    layout.copy("nasty", f"docker-archive:{folder}/docker.tar")
    layout.save_zstd("nasty", folder / "zstd.tar")
    storage = folder / "registry"
    with registry(storage) as public, registry(storage, authenticated=True) as private:
        for tag in ["nasty", "multi", "foreign"]:
            public.push(layout, tag)
        print(public.address, private.address, flush=True)
        sys.stdin.read()


match sys.argv[1:]:
    case ["serve", folder]:
        serve(Path(folder))
    case ["describe", folder]:
        print(*describe_tree(Path(folder)), sep="\n")
    case _:
        sys.exit(__doc__)
