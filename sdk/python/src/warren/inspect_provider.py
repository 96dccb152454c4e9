"""Warren as a sandbox for Inspect: `sandbox="warren"`, or `sandbox=("warren", CONFIG)`.

CONFIG is a template's name or a `WarrenConfig`. A task makes one sandbox, and each of its samples
starts as a fork of that.
"""

import errno
import os
import shlex
import uuid
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, overload

import anyio
from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxConnection,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxUserUnsupportedError,
    sandboxenv,
)
from pydantic import BaseModel

from . import AsyncClient, AsyncSandbox, errors
from .aio.runtime import closing

LABEL = {"inspect": "true"}
# A sample waits this long for the host to have room.
QUEUE_S = 3600
# The API takes less in `cmd` than Linux does, so a longer command goes as a script.
DIRECT_COMMAND_BYTES = 512 << 10
NOT_EXECUTABLE = 126
# Inspect wants the user's permissions enforced, which the API's file routes do not do.
READ = ("/bin/sh", "-c", 'case $0 in /*) exec cat "$0";; *) exec cat "./$0"; esac')
WRITE = ("/bin/sh", "-c", 'case $0 in ?*/*) mkdir -p -- "${0%/*}" || exit; esac; exec cat >"$0"')
# So that the sandbox's own PATH chooses no program for root, and errors are in English.
PLAIN = {"PATH": "/usr/bin:/bin", "LC_ALL": "C"}
COMPLAINT_CHARACTERS = 4096


class WarrenConfig(BaseModel, frozen=True, extra="forbid"):
    template: str | None = None
    setup: str | None = None
    """A line of `sh` that runs once. Each sample has the files and processes that it leaves."""
    allow: tuple[str, ...] = ()
    """The hosts that the samples may reach."""
    vcpus: int | None = None
    memory_mib: int | None = None
    disk_mib: int | None = None


@dataclass
class Parent:
    """The sandbox that a configuration's samples are forks of. It is paused, so takes no room."""

    lock: anyio.Lock = field(default_factory=anyio.Lock)
    sandbox: AsyncSandbox | None = None


@sandboxenv(name="warren")
class WarrenSandbox(SandboxEnvironment):
    _parents: ClassVar[dict[object, Parent]] = {}

    def __init__(self, sandbox: AsyncSandbox) -> None:
        super().__init__()
        self.sandbox = sandbox

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> BaseModel:
        return WarrenConfig(**config)

    @classmethod
    async def task_init(cls, task_name: str, config: SandboxEnvironmentConfigType | None) -> None:
        await cls._parent(config)

    @classmethod
    async def _parent(cls, config: SandboxEnvironmentConfigType | None) -> AsyncSandbox:
        parent = cls._parents.setdefault(config, Parent())
        async with parent.lock:
            parent.sandbox = parent.sandbox or await _prepare(config)
            return parent.sandbox

    @classmethod
    async def sample_init(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        metadata: dict[str, str],
    ) -> dict[str, SandboxEnvironment]:
        (fork,) = await (await cls._parent(config)).fork(queue_s=QUEUE_S)
        return {"default": cls(fork)}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        # After an interruption, `task_cleanup` deletes them with their parent.
        if not interrupted:
            for environment in environments.values():
                await environment.as_type(cls).sandbox.delete()

    @classmethod
    async def task_cleanup(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, cleanup: bool
    ) -> None:
        parent = cls._parents.pop(config, Parent()).sandbox
        if parent and cleanup:
            await parent.__aexit__()

    @classmethod
    async def cli_cleanup(cls, id: str | None) -> None:
        async with AsyncClient() as client:
            for sandbox in await client.sandboxes(metadata=LABEL):
                if id in (None, sandbox.id):
                    await sandbox.delete()

    async def connection(self, *, user: str | None = None) -> SandboxConnection:
        command = ["warren", "shell", self.sandbox.id, *(["--user", user] if user else [])]
        return SandboxConnection(type="warren", command=shlex.join(command))

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        limit = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        try:
            result = await self.sandbox.run(
                await self._within_limit(cmd, user),
                stdin=input,
                cwd=cwd,
                env=env,
                user=user,
                timeout_s=timeout,
                kept_bytes=limit,
            )
        except errors.InvalidRequest as error:
            raise _about_user(error, user) from None
        if result.timed_out:
            raise TimeoutError(f"the command did not end in {timeout} s")
        if result.truncated:
            limit_text = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE_STR
            raise OutputLimitExceededError(limit_text, result.stdout)
        said = result.stderr.lower()
        if result.exit_code == NOT_EXECUTABLE and cmd[0].lower() in said and "denied" in said:
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), cmd[0])
        return ExecResult(result.ok, result.exit_code, result.stdout, result.stderr)

    async def _within_limit(self, cmd: list[str], user: str | None) -> list[str]:
        if sum(len(word.encode()) for word in cmd) <= DIRECT_COMMAND_BYTES:
            return cmd
        path = f"/tmp/.inspect-{uuid.uuid4().hex}"
        script = f"/bin/rm {path}\nexec {shlex.join(cmd)}\n"
        await self.sandbox.files.as_user(user).write(path, script, mode=0o600)
        return ["/bin/sh", path]

    async def write_file(
        self, file: str, contents: str | bytes, *, user: str | None = None
    ) -> None:
        try:
            result = await self.sandbox.run([*WRITE, file], stdin=contents, user=user, env=PLAIN)
        except errors.InvalidRequest as error:
            raise _about_user(error, user) from None
        if not result.ok:
            raise _about_file(result.stderr, file)

    @overload
    async def read_file(
        self, file: str, text: Literal[True] = True, *, user: str | None = None
    ) -> str: ...

    @overload
    async def read_file(
        self, file: str, text: Literal[False], *, user: str | None = None
    ) -> bytes: ...

    async def read_file(
        self, file: str, text: bool = True, *, user: str | None = None
    ) -> str | bytes:
        try:
            reading = await self.sandbox.start([*READ, file], user=user, env=PLAIN, lossless=True)
        except errors.InvalidRequest as error:
            raise _about_user(error, user) from None
        content, complaint = bytearray(), ""
        async with closing(reading.output()) as chunks:
            async for chunk in chunks:
                if chunk.stream == "stderr":
                    complaint = (complaint + chunk.text)[-COMPLAINT_CHARACTERS:]
                    continue
                content += chunk.data
                if len(content) > SandboxEnvironmentLimits.MAX_READ_FILE_SIZE:
                    with suppress(errors.CommandConflict):
                        await reading.kill()
                    limit_text = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR
                    raise OutputLimitExceededError(limit_text, None)
        if not reading.exit or reading.exit["exit_code"]:
            raise _about_file(complaint, file)
        return content.decode() if text else bytes(content)


async def _prepare(given: SandboxEnvironmentConfigType | None) -> AsyncSandbox:
    fields = given if isinstance(given, BaseModel) else {"template": given}
    config = WarrenConfig.model_validate(fields)
    sandbox = await AsyncSandbox.create(
        template=config.template,
        vcpus=config.vcpus,
        memory_mib=config.memory_mib,
        disk_mib=config.disk_mib,
        network={"allow": list(config.allow)},
        metadata=LABEL,
        undo=False,
        checkpoint_interval_s=0,
        queue_s=QUEUE_S,
    )
    try:
        if config.setup:
            (await sandbox.run(config.setup)).check()
        await sandbox.pause()
    except BaseException:
        await sandbox.__aexit__()
        raise
    return sandbox


def _about_user(error: errors.ApiError, user: str | None) -> Exception:
    is_unknown = user is not None and f'user "{user}"' in error.detail
    return SandboxUserUnsupportedError(error.detail) if is_unknown else error


def _about_file(complaint: str, file: str) -> OSError:
    for number in (errno.EACCES, errno.EISDIR, errno.ENOENT, errno.ENOTDIR, errno.ENOSPC):
        if complaint.rstrip().endswith(os.strerror(number)):
            return OSError(number, os.strerror(number), file)
    return OSError(errno.EIO, complaint.strip(), file)
