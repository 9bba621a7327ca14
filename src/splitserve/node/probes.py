"""A node's HTTP listener for start-up, readiness and liveness probes."""

import contextlib
import re
import selectors
import socket
import threading
import time
from collections.abc import Callable, Iterator, Mapping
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
    stop, stopped = socket.socketpair()
    with listener, stop, stopped:
        server = _Server(listener, probes)
        thread = threading.Thread(target=server.run, args=(stopped,), name="probes", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.send(b"\0")
            thread.join()


class _Server:
    """It waits on no client. When there are too many, the one that has dawdled longest makes room."""

    def __init__(self, listener: socket.socket, probes: Probes) -> None:
        self._listener = listener
        self._probes = probes
        self._selector = selectors.DefaultSelector()
        self._requests: dict[socket.socket, bytes] = {}
        """What each client has sent so far, oldest first."""

    def run(self, stopped: socket.socket) -> None:
        self._listener.setblocking(False)
        with self._selector:
            for each in (self._listener, stopped):
                self._selector.register(each, selectors.EVENT_READ, each)
            while stopped not in (ready := [key.data for key, _ in self._selector.select()]):
                for client in self._requests.keys() & ready:
                    self._read(client)
                if self._listener in ready:
                    self._accept()
            for client in list(self._requests):
                self._hang_up(client)

    def _accept(self) -> None:
        try:
            client, _ = self._listener.accept()
        except OSError:
            time.sleep(0.01)  # out of descriptors, the listener stays readable
            return
        if len(self._requests) >= MOST_CLIENTS:
            self._hang_up(next(iter(self._requests)))
        client.setblocking(False)
        self._requests[client] = b""
        self._selector.register(client, selectors.EVENT_READ, client)

    def _read(self, client: socket.socket) -> None:
        with contextlib.suppress(OSError):
            if data := client.recv(_LONGEST_REQUEST_BYTES):
                request = self._requests[client] = self._requests[client] + data
                if len(request) < _LONGEST_REQUEST_BYTES and not _END_OF_HEADERS.search(request):
                    return
                client.send(self._response(request))  # it fits in any socket's buffer
        self._hang_up(client)

    def _hang_up(self, client: socket.socket) -> None:
        del self._requests[client]
        self._selector.unregister(client)
        client.close()

    def _response(self, request: bytes) -> bytes:
        line = _REQUEST_LINE.match(request)
        method, path = (line[1].decode(), line[2].decode("latin-1")) if line else ("", "")
        if not (line and _END_OF_HEADERS.search(request)):
            status, text = HTTPStatus.BAD_REQUEST, "this is not a short HTTP/1 request"
        elif path not in self._probes:
            status, text = HTTPStatus.NOT_FOUND, f"the probes are {', '.join(self._probes)}"
        elif method not in ("GET", "HEAD"):
            status, text = HTTPStatus.METHOD_NOT_ALLOWED, "a probe is a GET"
        elif reason := self._probes[path]():
            status, text = HTTPStatus.SERVICE_UNAVAILABLE, reason
        else:
            status, text = HTTPStatus.OK, "ok"
        body = f"{text}\n".encode()
        head = (
            f"HTTP/1.1 {status.value} {status.phrase}\r\nAllow: GET, HEAD\r\nConnection: close\r\n"
            f"Content-Type: text/plain\r\nContent-Length: {len(body)}\r\n\r\n"
        )
        return head.encode() + (b"" if method == "HEAD" else body)
