"""Who is at the other end of a Unix socket. An abstract one has no file permissions to keep others out."""

import os
import socket
import struct

_CREDENTIALS = struct.Struct("3i")


def own_users_pid(peer: socket.socket) -> int | None:
    """The peer's pid, or None if it is another user's process."""
    pid, user, _ = _CREDENTIALS.unpack(
        peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    )
    return int(pid) if user == os.geteuid() else None
