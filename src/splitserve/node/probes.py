"""A node's HTTP listener for start-up, readiness and liveness probes."""

import asyncio
import contextlib
import re
import socket
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from http import HTTPStatus

from splitserve.errors import SetupError
from splitserve.process.listening import listen_as_flagged, resolve_flag

Probes = Mapping[str, Callable[[], str | None]]
"""By path, what gives the reason that a probe fails, or None."""

MOST_CLIENTS = 64
_LONGEST_REQUEST_BYTES = 8192
_REQUEST_LINE = re.compile(rb"([A-Z]+) (/[^ ?]*)\S* HTTP/1\.[01]\r?\n")
_END_OF_HEADERS = re.compile(rb"\n\r?\n")


def bind_probes(host: str | None, port: int | None) -> socket.socket | None:
    """From `--probe-host` and `--probe-port`."""
    if port is None:
        if host is not None:
            raise SetupError("--probe-host needs --probe-port, which turns the probes on.")
        return None
    ip = resolve_flag("--probe-host", "127.0.0.1" if host is None else host)
    return listen_as_flagged(ip, port, "--probe-host", "--probe-port")


@contextlib.contextmanager
def answering(listener: socket.socket | None, probes: Probes) -> Iterator[None]:
    """From a thread, for the length of a `with` block. It closes the listener."""
    if listener is None:
        yield
        return
    stop: Future[None] = Future()
    serving = _serve(listener, probes, stop)
    thread = threading.Thread(target=asyncio.run, args=(serving,), name="probes", daemon=True)
    with listener:
        thread.start()
        try:
            yield
        finally:
            stop.set_result(None)
            thread.join()


async def _serve(listener: socket.socket, probes: Probes, stop: Future[None]) -> None:
    accepting = asyncio.create_task(_accept(listener, probes))
    await asyncio.wrap_future(stop)
    accepting.cancel()


async def _accept(listener: socket.socket, probes: Probes) -> None:
    """When there are too many clients, the one that has dawdled longest makes room."""
    listener.setblocking(False)
    answers: list[asyncio.Task[None]] = []
    while True:
        try:
            client, _ = await asyncio.get_running_loop().sock_accept(listener)
        except OSError:
            await asyncio.sleep(0.01)  # out of descriptors, the listener stays readable
            continue
        answers = [answer for answer in answers if not answer.done()]
        if len(answers) >= MOST_CLIENTS:
            answers.pop(0).cancel()
        answers.append(asyncio.create_task(_answer(client, probes)))
        await asyncio.sleep(0)  # or a flood of connections would keep every answer from starting


async def _answer(client: socket.socket, probes: Probes) -> None:
    request = b""
    with client, contextlib.suppress(OSError):
        while data := await asyncio.get_running_loop().sock_recv(client, _LONGEST_REQUEST_BYTES):
            request += data
            if len(request) >= _LONGEST_REQUEST_BYTES or _END_OF_HEADERS.search(request):
                client.send(_response(request, probes))  # it fits in any socket's buffer
                return


def _response(request: bytes, probes: Probes) -> bytes:
    line = _REQUEST_LINE.match(request)
    method, path = (line[1].decode(), line[2].decode("latin-1")) if line else ("", "")
    if not (line and _END_OF_HEADERS.search(request)):
        status, text = HTTPStatus.BAD_REQUEST, "this is not a short HTTP/1 request"
    elif path not in probes:
        status, text = HTTPStatus.NOT_FOUND, f"the probes are {', '.join(probes)}"
    elif method not in ("GET", "HEAD"):
        status, text = HTTPStatus.METHOD_NOT_ALLOWED, "a probe is a GET"
    elif reason := probes[path]():
        status, text = HTTPStatus.SERVICE_UNAVAILABLE, reason
    else:
        status, text = HTTPStatus.OK, "ok"
    body = f"{text}\n".encode()
    head = (
        f"HTTP/1.1 {status.value} {status.phrase}\r\nAllow: GET, HEAD\r\nConnection: close\r\n"
        f"Content-Type: text/plain\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    return head.encode() + (b"" if method == "HEAD" else body)
