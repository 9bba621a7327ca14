"""The writing side of a connection, which gives a slow reader a deadline."""

import asyncio
from collections import deque
from typing import Any

from splitserve.api.http.byte_budget import Reservation
from splitserve.api.http.connection_table import ConnectionTable
from splitserve.api.http.deadline import Deadline

_PIECE_BYTES = 32 * 2**10
_BUFFERED_BYTES = 4 * _PIECE_BYTES
"""About what the layers below hold when they ask for a pause."""


class PacedTransport(asyncio.Transport):
    """Passes a large write on in pieces, so that each pause says that the client has stopped taking it."""

    def __init__(self, inner: asyncio.Transport, socket: asyncio.Transport, table: ConnectionTable) -> None:
        """`inner` is `socket`, or TLS on top of it."""
        super().__init__()
        self._inner = inner
        self._socket = socket
        self._table = table
        self._unsent: deque[memoryview] = deque()
        self._closing = False
        self._deadline = Deadline()
        self._blocked: Reservation | None = None
        inner.set_write_buffer_limits(_PIECE_BYTES)

    @property
    def blocked(self) -> bool:
        return self._blocked is not None

    def write(self, data: bytes | bytearray | memoryview) -> None:
        if self.is_closing():
            return
        if len(data) <= _PIECE_BYTES and not self._unsent:
            self._inner.write(data)
            return
        self._unsent.append(memoryview(data))
        if self._blocked:
            self._blocked.grow(len(data))
        else:
            self._flush()

    def close(self) -> None:
        if not self._closing:
            self._closing = True
            self._table.mark(self._socket, waiting=True)
            self._flush()

    def abort(self) -> None:
        self._table.abort(self._socket)
        self.on_lost()

    def is_closing(self) -> bool:
        return self._closing or self._socket.is_closing() or self._inner.is_closing()

    def get_write_buffer_size(self) -> int:
        layers = {self._inner, self._socket}
        return sum(map(len, self._unsent)) + sum(layer.get_write_buffer_size() for layer in layers)

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        return self._inner.get_extra_info(name, default)

    def pause_reading(self) -> None:
        if not self.is_closing():
            self._inner.pause_reading()

    def resume_reading(self) -> None:
        if not self.is_closing():
            self._inner.resume_reading()

    def on_paused(self) -> None:
        table, limits = self._table, self._table.limits
        late = f"its answer went unread for {limits.unread_s:g} s"
        self._deadline.set(limits.unread_s, lambda: self._drop(late))
        crowded = f"unread answers hold over {limits.unread_bytes:,} bytes"
        self._blocked = Reservation(table.unread, lambda: self._drop(crowded))
        # A view keeps the whole of its write in memory.
        self._blocked.grow(_BUFFERED_BYTES + sum(memoryview(view.obj).nbytes for view in self._unsent))
        table.unread.trim(limits.unread_bytes, self._blocked, limits.patience_s)

    def on_resumed(self) -> None:
        self._unblock()
        self._flush()

    def on_lost(self) -> None:
        self._closing = True
        self._unsent.clear()
        self._unblock()

    def _unblock(self) -> None:
        self._deadline.clear()
        if self._blocked:
            self._blocked.release()
            self._blocked = None

    def _flush(self) -> None:
        while self._unsent and not (self._blocked or self._socket.is_closing()):
            view = self._unsent.popleft()
            if len(view) > _PIECE_BYTES:
                self._unsent.appendleft(view[_PIECE_BYTES:])
            self._inner.write(bytes(view[:_PIECE_BYTES]))
        if self._closing and not self._blocked:
            # Closing waits for the client to take what is buffered.
            self._deadline.set(self._table.limits.unread_s, self.abort)
            if not self._inner.is_closing():
                self._inner.close()

    def _drop(self, why: str) -> None:
        self._table.warn("unread", self._socket, f"closed, since {why}.")
        self.abort()
