"""`warren exec` and `warren shell`, with pipes and with a terminal."""

import fcntl
import os
import random
import select
import struct
import subprocess
import termios
import time
from hashlib import sha256
from subprocess import PIPE

from harness import MIB, patience

from .program import (
    finish,
)


def test_the_status_is_the_commands_or_says_whose_fault_it_was(warren, sandbox):
    warren("exec", sandbox.id, "--", "sh", "-c", "exit 42", status=42)
    warren("exec", sandbox.id, "--", "sh", "-c", "kill -TERM $$", status=143)
    warren("exec", sandbox.id, "--", "no-such-program", status=127)
    warren("exec", sandbox.id, "--timeout", "1", "--", "sleep", "1000", status=124)
    assert "nowhere" in warren("exec", "nowhere", "--", "true", status=125)[1]
    warren("exec", status=125)
    warren("ls", "--no-such-flag", status=2)


def test_user_folder_and_variables_are_passed(warren, sandbox):
    flags = ("-u", "root", "-w", "/tmp", "-e", "A=b=c", "-e", "MINE")
    script = "echo $(whoami) $PWD $A $MINE"
    out = warren.out("exec", sandbox.id, *flags, "sh", "-c", script, env={"MINE": "ours"})
    assert out == "root /tmp b=c ours"


def test_large_binary_input_comes_back_unchanged(warren, sandbox):
    data = random.Random(1).randbytes(9 * MIB + 1)
    out, _ = warren("exec", sandbox.id, "--", "cat", input=data)
    assert sha256(out).digest() == sha256(data).digest()


def test_input_may_be_empty_unread_or_never_closed(warren, sandbox):
    assert warren.out("exec", sandbox.id, "--", "cat") == ""
    assert warren("exec", sandbox.id, "head", "-c2", input=b"y" * 4 * MIB)[0] == b"yy"
    assert warren.start("exec", sandbox.id, "true", stdin=PIPE).wait(patience()) == 0


def test_sigterm_reaches_the_command(warren, sandbox):
    script = "trap 'exit 9' TERM; echo ready; sleep 1000 & wait"
    process = warren.started("exec", sandbox.id, "--", "sh", "-c", script)
    process.terminate()
    finish(process, 9)


def test_a_pause_that_was_asked_for_is_not_undone(warren, sandbox):
    script = "cat; echo ready; sleep 1000"
    process = warren.started("exec", sandbox.id, "--", "sh", "-c", script)
    sandbox.pause()
    assert b"paused" in finish(process, 125)[1]
    assert sandbox.info()["state"] == "paused"


class Terminal:
    """`warren` on a terminal of its own."""

    def __init__(self, warren, *arguments):
        self.master, self.slave = os.openpty()
        warren.cleanup.callback(os.close, self.master)
        warren.cleanup.callback(os.close, self.slave)
        self.resize(rows=30, cols=100)
        self.settings = termios.tcgetattr(self.slave)
        self.seen = b""
        self.process = warren.start(
            *arguments,
            **dict.fromkeys(["stdin", "stdout", "stderr"], self.slave),
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )

    def resize(self, rows, cols):
        fcntl.ioctl(self.master, termios.TIOCSWINSZ, struct.pack("4H", rows, cols, 0, 0))

    def type(self, keys):
        os.write(self.master, keys.encode())

    def expect(self, text):
        deadline = time.monotonic() + patience()
        while text.encode() not in self.seen:
            left = deadline - time.monotonic()
            assert left > 0 and select.select([self.master], [], [], left)[0], self.seen[-2000:]
            self.seen += os.read(self.master, 4096)
        self.seen = self.seen.partition(text.encode())[2]

    @property
    def is_as_it_was(self):
        return termios.tcgetattr(self.slave) == self.settings


def test_a_shell_gets_keys_and_sizes_and_gives_the_terminal_back(warren, sandbox):
    terminal = Terminal(warren, "shell", sandbox.id)
    terminal.expect("$ ")
    assert not terminal.is_as_it_was
    terminal.type("until [ $(tput cols) = 132 ]; do stty size; sleep 0.2; done; stty size\r")
    terminal.expect("30 100")
    terminal.resize(rows=50, cols=132)
    terminal.expect("50 132")
    terminal.type("sh -c 'echo $((6 * 7))nd; exec sleep 1000'\r")
    terminal.expect("42nd")
    terminal.type("\x03")
    terminal.expect("$ ")
    terminal.type("exit 5\r")
    assert terminal.process.wait(patience()) == 5
    assert terminal.is_as_it_was


def test_the_terminal_is_given_back_after_a_signal_or_a_failure(warren, sandbox):
    for end, status in [(subprocess.Popen.terminate, 143), (lambda _: sandbox.delete(), 125)]:
        terminal = Terminal(warren, "exec", "-t", sandbox.id, "sh")
        terminal.expect("$ ")
        end(terminal.process)
        assert terminal.process.wait(patience()) == status
        assert terminal.is_as_it_was


def test_piped_input_ends_on_a_terminal_too(warren, sandbox):
    out, _ = warren("exec", "-t", sandbox.id, "wc", "-c", input=b"no newline")
    assert out.endswith(b"10\r\n")
