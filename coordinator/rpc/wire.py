"""Messages over a Unix socket, each behind its length."""

import asyncio
import functools
import logging
import operator
import secrets
import socket
import struct
import time
from collections.abc import Callable
from typing import Any, cast

from splitserve.coordinator.rpc.messages import FromApi, Operation, ToApi
from splitserve.protocol.codec import LONGEST_MESSAGE_BYTES, Codec, MalformedMessageError
from splitserve.protocol.peer_user import own_users_pid

log = logging.getLogger(__name__)

MOST_UNSENT_BYTES = 64 << 20

_RECEIVING_S = 0.01
"""Then the event loop turns to what the messages so far have woken."""
_LENGTH = struct.Struct("<I")


def wire_codec() -> Codec:
    return Codec(functools.reduce(operator.or_, Operation.__subclasses__(), FromApi | ToApi))


def listen() -> tuple[socket.socket, str]:
    """A socket and its name. The name is abstract, so SIGKILL leaves no file behind."""
    name, listener = f"splitserve-api-{secrets.token_hex(8)}", socket.socket(socket.AF_UNIX)
    listener.bind(_address_of(name))
    listener.listen(socket.SOMAXCONN)
    return listener, name


def dial(name: str) -> socket.socket:
    """It never waits: a local connection is made at once, or raises `OSError`."""
    link = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    try:
        link.connect(_address_of(name))
    except OSError:
        link.close()
        raise
    return link


def _address_of(name: str) -> str:
    return f"\0{name}"


class Wire(asyncio.Protocol):
    """One connection. It never waits to send, and talks only to a process of the same user."""

    def __init__(
        self, codec: Codec, on_message: Callable[["Wire", Any], None], on_lost: Callable[["Wire"], None]
    ) -> None:
        self._codec = codec
        self._on_message = on_message
        self._on_lost = on_lost
        self._unread = bytearray()
        self._has_room = asyncio.Event()
        self._has_room.set()
        self.peer_pid = 0

    @property
    def backed_up(self) -> bool:
        return self._transport.get_write_buffer_size() > MOST_UNSENT_BYTES

    def send(self, message: FromApi | ToApi) -> None:
        self.send_encoded(self._codec.encode(message))

    def send_encoded(self, data: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(_LENGTH.pack(len(data)) + data)

    async def drained(self) -> None:
        """Wait until little is unsent, or the connection has ended."""
        while not self._has_room.is_set():
            await self._has_room.wait()

    def abort(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        if (pid := own_users_pid(transport.get_extra_info("socket"))) is None:
            self.abort()  # no key is asked for behind this socket
        else:
            self.peer_pid = pid

    def data_received(self, data: bytes) -> None:
        unread, start, until = self._unread, 0, time.monotonic() + _RECEIVING_S
        unread += data
        while len(unread) - start >= _LENGTH.size and not self._transport.is_closing():
            if time.monotonic() > until:
                self._transport.pause_reading()
                asyncio.get_running_loop().call_soon(self._go_on)
                break
            (length,) = _LENGTH.unpack_from(unread, start)
            stop = start + _LENGTH.size + length
            if length > LONGEST_MESSAGE_BYTES:
                self._hang_up(f"{length:,} bytes are too many")
            if stop > len(unread):
                break
            try:
                (message,) = self._codec.decode(bytes(unread[stop - length : stop]))
            except MalformedMessageError as error:
                self._hang_up(str(error))
            else:
                self._on_message(self, message)
            start = stop
        del unread[:start]

    def pause_writing(self) -> None:
        self._has_room.clear()

    def resume_writing(self) -> None:
        self._has_room.set()

    def connection_lost(self, error: Exception | None) -> None:
        self._has_room.set()
        self._on_lost(self)

    def _go_on(self) -> None:
        if not self._transport.is_closing():
            self._transport.resume_reading()
            self.data_received(b"")

    def _hang_up(self, flaw: str) -> None:
        log.warning("hung up on pid %d, for a malformed message: %s", self.peer_pid, flaw)
        self.abort()
