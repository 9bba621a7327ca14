"""Listening sockets from a host flag and a port flag, with errors that name the one at fault."""

import errno
import os
import socket

from splitserve.errors import SetupError
from splitserve.protocol.network import join_address, open_listener, resolve


def resolve_flag(flag: str, host: str) -> str:
    try:
        return resolve(host)
    except OSError as error:
        raise SetupError(f"{flag}: {host!r} is not an address or a known name.") from error


def listen_as_flagged(ip: str, port: int, host_flag: str, port_flag: str) -> socket.socket:
    try:
        return open_listener(ip, port)
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        flag = host_flag if error.errno in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT) else port_flag
        raise SetupError(f"Cannot listen on {join_address(ip, port)}: {reason}. Check {flag}.") from error
