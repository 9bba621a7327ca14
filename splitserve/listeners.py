"""The coordinator's two listening sockets, bound before anything slow so that a busy port fails at once."""

import errno
import os
import socket
from typing import NamedTuple, Self

from paged_engine.core.errors import SetupError

_BACKLOG = 4096


class Listeners(NamedTuple):
    http: socket.socket
    control: socket.socket

    @classmethod
    def bind(cls, host: str, port: int, control_port: int) -> Self:
        # The control channel has no authentication, so it stays on loopback wherever the API listens.
        return cls(_listen(host, port, "--port"), _listen("127.0.0.1", control_port, "--control-port"))

    @classmethod
    def inherit(cls, http_descriptor: int, control_descriptor: int) -> Self:
        return cls(socket.socket(fileno=http_descriptor), socket.socket(fileno=control_descriptor))

    @property
    def url(self) -> str:
        host, port = self.http.getsockname()[:2]
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    @property
    def control_address(self) -> str:
        host, port = self.control.getsockname()
        return f"{host}:{port}"


def _listen(host: str, port: int, flag: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        address = socket.getaddrinfo(host, port, family, socket.SOCK_STREAM)[0][4]
        return socket.create_server(address, family=family, backlog=_BACKLOG)
    except (socket.gaierror, UnicodeError) as error:
        raise SetupError(f"--host {host} is not an address or a known name.") from error
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise SetupError(
                f"Port {port} is already in use on {host}. Choose another with {flag}."
            ) from error
        raise SetupError(f"Cannot listen on {host}, port {port}: {os.strerror(error.errno or 0)}.") from error
