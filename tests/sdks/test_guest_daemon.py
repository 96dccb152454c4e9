"""What clients notice of E2B's guest daemon, beyond the shape of its replies."""

import re

import httpx
import pytest

e2b = pytest.importorskip("e2b")


def test_errors_carry_the_phrases_that_adapters_match_on(create):
    sandbox = create()
    files, commands = sandbox.files, sandbox.commands
    files.write("file", "")
    assert files.make_dir("folder") and not files.make_dir("folder")
    sleeper = commands.run("sleep 1000", background=True)
    for phrase, call in {
        "already exists but it is not a directory": lambda: files.make_dir("file"),
        "path 'missing' does not exist": lambda: files.read("missing"),
        "path is a directory": lambda: files.write("folder", ""),
        "path is not a directory": lambda: files.list("file"),
        "path not found: .* no such file or directory": lambda: files.list("missing"),
        "source file not found": lambda: files.rename("missing", "other"),
        "file not found": lambda: files.get_info("missing"),
        "cwd does not exist": lambda: commands.run("true", cwd="missing"),
        "invalid username": lambda: commands.run("true", user="missing"),
        "process with pid 99999 not found": lambda: commands.connect(99999),
        "stdin not enabled or closed": lambda: commands.send_stdin(sleeper.pid, "x"),
        "signal: killed": lambda: sleeper.kill() and sleeper.wait(),
    }.items():
        with pytest.raises(Exception) as failure:
            call()
        said = f"{failure.value} {getattr(failure.value, 'error', '')}"
        assert re.search(phrase, said), said


def test_input_closes_twice_modes_have_their_special_bits_and_a_download_has_ranges(create):
    sandbox = create()
    sleeper = sandbox.commands.run("sleep 1000", background=True, stdin=True)
    sleeper.close_stdin()
    sleeper.close_stdin()
    assert sandbox.files.get_info("/tmp").permissions == "dtrwxrwxrwx"
    assert sandbox.files.get_info("/usr/bin/sudo").permissions == "urwxr-xr-x"
    sandbox.files.write("file", "0123456789")
    part = httpx.get(sandbox.download_url("file"), headers={"Range": "bytes=2-4"})
    assert (part.status_code, part.text) == (206, "234")
