"""Which server to use, and with which key."""

import json
import os
import subprocess
from urllib.parse import urlsplit

from .exceptions import Unreachable


def find_server(url: str | None, key: str | None) -> tuple[str, str]:
    """Chooses as the command line does. It blocks while that starts a local server."""
    url = (url or os.environ.get("WARREN_URL", "")).strip()
    key = (key or os.environ.get("WARREN_API_KEY", "")).strip()
    if not url:
        local = _ask_command_line()
        url, key = local["WARREN_URL"], key or local["WARREN_API_KEY"]
    if not key:
        raise Unreachable(f"there is no key for {url}; set WARREN_API_KEY")
    if not (key.isascii() and key.isprintable()):
        raise Unreachable("the API key holds a character that no key has")
    if urlsplit(url).scheme not in ("http", "https"):
        raise Unreachable(f"{url!r} is not a URL like https://warren.example.com")
    return url.rstrip("/"), key


def _ask_command_line() -> dict[str, str]:
    advice = "to use another server, set WARREN_URL and WARREN_API_KEY"
    try:
        done = subprocess.run(["warren", "env", "--json"], stdout=subprocess.PIPE, check=True)
    except FileNotFoundError:
        raise Unreachable(
            f"`warren` is not on PATH, so there is no local server; {advice}"
        ) from None
    except subprocess.CalledProcessError:
        raise Unreachable(f"`warren env` found no local server; {advice}") from None
    variables: dict[str, str] = json.loads(done.stdout)
    return variables
