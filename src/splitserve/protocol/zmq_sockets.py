"""The TCP connections under a ZeroMQ socket: making them, watching them, and noticing a dead one."""

import contextlib
import secrets
import socket
from collections.abc import Iterator

import zmq
from zmq.utils.monitor import parse_monitor_message

from splitserve.protocol.network import resolve, split_address

HANDSHAKE_FAILED = (
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
)

_GREETING = b"\xff" + bytes(8) + b"\x7f\x03"
"""ZMTP's signature and major version. A peer answers them with the whole of its greeting."""
_MECHANISM = slice(12, 32)


def is_readable(zmq_socket: "zmq.Socket[bytes]") -> bool:
    return bool(int(zmq_socket.get(zmq.EVENTS)) & zmq.POLLIN)


def dial(zmq_socket: "zmq.Socket[bytes]", address: str) -> None:
    """ZeroMQ looks a name up again for each connection, but only in one family."""
    with contextlib.suppress(OSError):
        zmq_socket.ipv6 = ":" in resolve(split_address(address)[0])
    zmq_socket.connect(f"tcp://{address}")


def drop_dead_connections(zmq_socket: "zmq.Socket[bytes]", after_s: int) -> None:
    """End a connection once the other *host* has acknowledged nothing for this long.

    A kernel answers for a process that is busy or frozen, so neither loses its connection. ZeroMQ's own
    heartbeats would end those too, and can abort the process when its receive queue is full.
    """
    zmq_socket.tcp_keepalive = 1
    zmq_socket.tcp_keepalive_idle = zmq_socket.tcp_keepalive_intvl = max(after_s // 3, 1)
    zmq_socket.tcp_keepalive_cnt = 3
    zmq_socket.tcp_maxrt = after_s * 1000


def mechanism_at(address: str) -> str | None:
    """The security mechanism that a ZeroMQ listener announces, or None if none answers there."""
    try:
        host, port = split_address(address)
        with socket.create_connection((resolve(host), port), timeout=1) as link, link.makefile("rb") as reply:
            link.sendall(_GREETING)
            greeting = reply.read(_MECHANISM.stop)
    except OSError:
        return None
    if len(greeting) < _MECHANISM.stop or greeting[0] != _GREETING[0]:
        return None
    return greeting[_MECHANISM].rstrip(b"\0").decode("ascii", "replace")


class Monitor:
    """What happens to a socket's connections. Make it before binding or connecting."""

    def __init__(self, watched: "zmq.Socket[bytes]", events: int) -> None:
        self._watched = watched
        address = f"inproc://monitor-{secrets.token_hex(8)}"
        self.socket: zmq.Socket[bytes] = watched.context.socket(zmq.PAIR)
        try:
            self.socket.linger = 0
            self.socket.rcvhwm = 0  # a full queue would block ZeroMQ's I/O thread
            watched.monitor(address, events)
            self.socket.connect(address)
        except zmq.ZMQError:
            self.socket.close()
            raise

    def events(self) -> Iterator[int]:
        while is_readable(self.socket):
            yield parse_monitor_message(self.socket.recv_multipart())["event"]

    def close(self) -> None:
        with contextlib.suppress(zmq.ContextTerminated):  # which has stopped the monitor already
            self._watched.monitor(None, 0)
        self.socket.close()
