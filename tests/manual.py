"""Reads the checkout's Markdown files, and types their examples into a shell."""

import os
import re
import shlex
import signal
import subprocess
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from subprocess import PIPE
from urllib.parse import unquote, urlsplit

from harness import BINARY, patience

CHECKOUT = Path(__file__).parents[1]
FENCE = re.compile(r"^ *(`{3,}|~{3,}) *(\w*).*\n((?:.*\n)*?) *\1 *$", re.MULTILINE)
CODE_SPAN = re.compile(r"`([^`]+)`")
LINK = re.compile(r"\]\(<?([^)\s>]+)|^\[[^]]+\]: +(\S+)|\b(?:href|src)=\"([^\"]+)", re.MULTILINE)
SHELLS = ("sh", "bash", "shell", "console")


@dataclass(frozen=True)
class Example:
    page: str
    language: str
    text: str

    @property
    def commands(self):
        lines = (line.strip() for line in self.text.replace("\\\n", " ").splitlines())
        return [line for line in lines if line and not line.startswith("#")]

    def is_named(self, page, start):
        return self.page == page and "\n".join(self.commands).startswith(start)


@cache
def pages():
    found = {}
    for folder, folders, files in os.walk(CHECKOUT):
        folders[:] = [it for it in folders if it not in ("target", "node_modules") and it[0] != "."]
        for path in (Path(folder, file) for file in files if file.endswith(".md")):
            found[str(path.relative_to(CHECKOUT))] = path.read_text()
    return found


def examples():
    return [
        Example(page, language, body)
        for page, text in pages().items()
        for _, language, body in FENCE.findall(text)
    ]


def example(page, start):
    found = [it for it in examples() if it.is_named(page, start)]
    assert len(found) == 1, f"{len(found)} examples in {page} start with {start!r}"
    return found[0]


def prose(text):
    return FENCE.sub("", text)


def anchors(text):
    """As GitHub makes them from headings."""
    found = set()
    for heading in re.findall(r"^#+ +(.*)", prose(text), re.MULTILINE):
        plain = re.sub(r"\]\(.*?\)", "", heading).strip().lower()
        anchor = first = re.sub(r"[^\w -]", "", plain).replace(" ", "-")
        repeats = 0
        while anchor in found:
            repeats += 1
            anchor = f"{first}-{repeats}"
        found.add(anchor)
    return found


def broken_links(page, text):
    broken = []
    for link in map("".join, LINK.findall(CODE_SPAN.sub("code", prose(text)))):
        url = urlsplit(link)
        if url.scheme or url.netloc:
            continue
        here = CHECKOUT / page
        target = here.parent / unquote(url.path) if url.path else here
        if not target.exists():
            broken.append(link)
        elif url.fragment and target.suffix == ".md":
            if unquote(url.fragment) not in anchors(target.read_text()):
                broken.append(link)
    return broken


def invocations(line):
    """The arguments of each `warren` that a line of shell starts, also within `$(...)`."""
    start = r"(?:^(?:\$ )?|[(;|&] *)(?:\w+=\S* +|sudo +(?:-\S+ +)*)*warren +"
    for match in re.finditer(start, line):
        words = shlex.shlex(line[match.end() :], posix=True, punctuation_chars=True)
        words.whitespace_split = True
        arguments = []
        # The quote that closes `"$(warren ...)"` seems to open another.
        with suppress(ValueError):
            for word in words:
                if word == "--" or word.startswith(tuple(");|&<>")):
                    break
                arguments.append(word)
        yield arguments


@cache
def usage(*command):
    """Its subcommands, and for each of its flags whether that takes a value."""
    text = subprocess.check_output([BINARY, *command, "--help"], text=True)
    listed = re.search(r"^Commands:\n((?:  .*\n)+)", text, re.MULTILINE)
    subcommands = re.findall(r"^  (\S+)", listed[1] if listed else "", re.MULTILINE)
    options = re.findall(r"^  (?:(-\w), |    )(--[\w-]+)( <)?", text, re.MULTILINE)
    return subcommands, {flag: bool(value) for *names, value in options for flag in names if flag}


def unknown_words(arguments):
    """The subcommands and flags that `--help` does not list."""
    command, unknown = [], []
    words = iter(arguments)
    for word in words:
        subcommands, flags = usage(*command)
        if word.startswith("-") and word != "-":
            flag, equals, _ = word.partition("=")
            if flag not in flags:
                unknown.append(flag)
            elif flags[flag] and not equals:
                next(words, None)
        elif word in subcommands:
            command.append(word)
        elif subcommands:
            # Capitals stand for any command.
            return unknown if word.isupper() else [*unknown, word]
    return unknown


class Shell:
    """Runs commands in order, each in a bash that has the variables and functions of the last."""

    def __init__(self, commands, folder, environment, check):
        self.remaining = list(commands)
        self.folder = folder
        self.environment = environment
        # What the text says, and what the test puts in its place.
        self.replacements = {}
        # How long one command may take.
        self.seconds = 200
        self._check = check
        self._saved = folder.with_name("environment")

    def write(self, name, text):
        (self.folder / name).parent.mkdir(exist_ok=True)
        (self.folder / name).write_text(text)

    def read(self, name):
        return (self.folder / name).read_text()

    def through(self, start, input=""):
        """Runs as far as the next command that has this start, and returns what that prints."""
        self._up_to(start)
        return self._run(self.remaining.pop(0), input)

    @contextmanager
    def endless(self, start):
        """As `through`, for a command that only a signal ends. Gives its lines as they come."""
        self._up_to(start)
        with self._started(self.remaining.pop(0)) as process:
            yield process.stdout

    def finish(self):
        while self.remaining:
            self._run(self.remaining.pop(0))

    def _up_to(self, start):
        assert any(it.startswith(start) for it in self.remaining), f"{start!r} is not to come"
        while not self.remaining[0].startswith(start):
            self._run(self.remaining.pop(0))

    def _run(self, command, input=""):
        with self._started(command) as process:
            out, err = process.communicate(input, timeout=patience(self.seconds))
        assert process.returncode == 0, f"{command}\nexited with {process.returncode}:\n{out}{err}"
        variables = self._saved.read_text().split("\0")[:-1]
        self.environment = dict(variable.split("=", 1) for variable in variables)
        return out

    @contextmanager
    def _started(self, command):
        for written, ours in self.replacements.items():
            command = command.replace(written, str(ours))
        self._check(command)
        script = f"trap 'env -0 >\"{self._saved}\"' EXIT\n{command}"
        with subprocess.Popen(
            ["bash", "-ae", "-o", "pipefail", "-c", script],
            cwd=self.folder,
            env=self.environment,
            text=True,
            start_new_session=True,
            **dict.fromkeys(("stdin", "stdout", "stderr"), PIPE),
        ) as process:
            try:
                yield process
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
