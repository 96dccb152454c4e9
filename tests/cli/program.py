"""Runs `warren`, and reads what it leaves."""

import json
import stat
import subprocess
from subprocess import DEVNULL, PIPE

from harness import MEMORY_MIB, patience

RUN = ("run", "--memory-mib", str(MEMORY_MIB))
AWKWARD_NAMES = ["two words", 'it\'s "quoted"', "new\nline", "café ☕", "a&b=c?#%41+", "-rf"]


class Warren:
    """Runs `warren` in a folder, and ends whatever is still running when the test is over."""

    def __init__(self, program, environment, folder, cleanup, **options):
        self.program = program
        self.environment = environment
        self.folder = folder
        self.cleanup = cleanup
        self.options = options

    def start(self, *arguments, env=None, **options):
        streams = {"stdin": DEVNULL, "stdout": PIPE, "stderr": PIPE}
        process = subprocess.Popen(
            [*self.program, *map(str, arguments)],
            env=self.environment | (env or {}),
            cwd=self.folder,
            **streams | self.options | options,
        )
        self.cleanup.enter_context(process)
        self.cleanup.callback(process.kill)
        return process

    def __call__(self, *arguments, status=0, input=None, **options):
        """Returns stdout and stderr, as text unless there is `input`."""
        if input is not None:
            options["stdin"] = PIPE
        out, err = finish(self.start(*arguments, **options), status, input)
        return (out, err) if input is not None else (out.decode(), err.decode())

    def out(self, *arguments, **options):
        return self(*arguments, **options)[0].removesuffix("\n")

    def json(self, *arguments, **options):
        return json.loads(self.out("--json", *arguments, **options))

    def started(self, *arguments, **options):
        """Returns once the command has printed `ready`."""
        process = self.start(*arguments, bufsize=0, **options)
        assert process.stdout.readline() == b"ready\n", process.stderr.read()
        return process


def finish(process, status=0, input=None):
    out, err = process.communicate(input, timeout=patience(200))
    assert process.returncode == status, err
    return out, err


def local_warren(server, folder, cleanup):
    """With nothing but a data directory."""
    return Warren(server.command_line(), server.environment(), folder, cleanup)


def assert_nothing_is_left(api):
    assert api.sandboxes() == []
    assert api.items("/v1/checkpoints") == []


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def record(server):
    return json.loads((server.data_dir / "server.json").read_text())
