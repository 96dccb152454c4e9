"""Commands on a terminal, by WebSocket and by the ordinary routes."""

import asyncio
import json
import socket
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

import websockets
from harness import patience

SIZE = {"cols": 80, "rows": 24}


@asynccontextmanager
async def connect(command, offset=0):
    url = urlsplit(command.attach["url"])
    address = f"ws://{url.netloc}{url.path}?token={command.attach['token']}&offset={offset}"
    # Given a socket, no version of the library looks for a proxy.
    with socket.create_connection((url.hostname, url.port)) as direct:
        async with (
            asyncio.timeout(patience()),
            websockets.connect(address, sock=direct) as terminal,
        ):
            yield terminal


async def read_until(terminal, text):
    screen = b""
    while text not in screen:
        message = await terminal.recv()
        assert isinstance(message, bytes), f"{message} came before {text} in {screen}"
        screen += message
    return screen


async def last_event(terminal):
    return json.loads([message async for message in terminal][-1])


def test_a_shell_on_a_websocket_takes_keys_a_resize_and_ctrl_c(sandbox):
    shell = sandbox.start("bash", "--norc", pty=SIZE, env={"PS1": "prompt> "})

    async def session():
        async with connect(shell) as terminal:
            await read_until(terminal, b"prompt> ")
            await terminal.send(b"stty size\n")
            await read_until(terminal, b"24 80")

            await terminal.send(json.dumps({"resize": {"cols": 132, "rows": 50}}))
            await terminal.send(b"stty size\n")
            await read_until(terminal, b"50 132")

            await terminal.send(b"sh -c 'echo $((6 * 7))nd; exec sleep 100000'\n")
            await read_until(terminal, b"42nd")
            await terminal.send(b"\x03")
            await read_until(terminal, b"prompt> ")
            await terminal.send(b"exit\n")
            return await last_event(terminal)

    event = asyncio.run(session())
    assert (event["event"], event["data"]["exit_code"]) == ("exit", 130)


def test_a_terminal_outlives_a_pause_and_goes_on_from_an_offset(sandbox):
    script = 'stty -echo; printf before; read word; printf "after $word"; sleep 100000'
    command = sandbox.start("sh", "-c", script, pty=SIZE)

    async def session():
        async with connect(command) as terminal:
            seen = await read_until(terminal, b"before")
            await asyncio.to_thread(sandbox.pause)
            assert await last_event(terminal) == {
                "event": "interrupted",
                "data": {"reason": "paused"},
            }
        await asyncio.to_thread(sandbox.resume)
        async with connect(command, offset=len(seen)) as terminal:
            await terminal.send(b"waking\n")
            assert await read_until(terminal, b"waking") == b"after waking"

    asyncio.run(session())


def test_a_terminal_also_works_without_a_websocket(sandbox):
    command = sandbox.start("sh", "-c", "read _; stty size; tty >&2", pty=SIZE)
    sandbox.api.post(f"{command.path}/resize", cols=100, rows=30)
    command.send(b"\n")
    assert b"30 100\r\n/dev/pts/" in command.output().stdout
