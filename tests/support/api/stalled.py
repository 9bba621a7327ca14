"""Connections that stop in the middle of a body."""

import contextlib
import socket
import ssl
from collections.abc import Iterator
from urllib.parse import urlsplit

from splitserve.process.open_files import allow_connections
from splitserve.protocol.network import is_loopback, resolve

_WAIT_S = 30


@contextlib.contextmanager
def stalled_bodies(
    url: str, count: int, size: int, tls: ssl.SSLContext | None = None
) -> Iterator[list[socket.socket]]:
    """Each connection sends all but the last byte of a body of `size` bytes, and stays open for the block."""
    server = urlsplit(url)
    host = resolve(server.hostname or "")
    if not is_loopback(host):
        raise ValueError(f"{url} is not on this machine's loopback.")
    allow_connections(count)
    head = f"POST /v1/completions HTTP/1.1\r\nHost: {server.netloc}\r\nContent-Length: {size}\r\n\r\n"
    request = head.encode() + b" " * (size - 1)
    with contextlib.ExitStack() as stack:
        links = []
        for _ in range(count):
            link = socket.create_connection((host, server.port), _WAIT_S)
            links.append(stack.enter_context(tls.wrap_socket(link, server_hostname=host) if tls else link))
            with contextlib.suppress(ConnectionError, ssl.SSLEOFError):  # the server may refuse it
                links[-1].sendall(request)
        yield links
