"""TLS under a connection, which counts as open from before its handshake."""

import asyncio
import ssl
from asyncio.sslproto import SSLProtocol

from splitserve.api.http.connection import HttpConnection
from splitserve.api.http.connection_table import ConnectionTable
from splitserve.api.http.deadline import Deadline

_RECORD_BYTES = 16 * 2**10


class TlsLayer(SSLProtocol):
    """A server's own `ssl` would hide the socket until then, and keep 512 KiB of buffers after an upload."""

    max_size = _RECORD_BYTES

    def __init__(self, connection: HttpConnection, table: ConnectionTable, context: ssl.SSLContext) -> None:
        # Its stub takes neither a plain protocol nor the lack of a waiter, though the class does.
        super().__init__(asyncio.get_running_loop(), connection, context, None, server_side=True)  # type: ignore[arg-type]
        self._connection = connection
        self._table = table
        self._socket: asyncio.Transport
        self._deadline = Deadline()
        self._set_read_buffer_limits(2 * _RECORD_BYTES)  # type: ignore[attr-defined]

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._socket = transport  # type: ignore[assignment]
        super().connection_made(transport)
        self._deadline.set(self._table.limits.handshake_s, self._check_handshake)
        self._connection.on_accepted(self._socket)

    def connection_lost(self, exc: BaseException | None) -> None:
        self._deadline.clear()
        self._table.remove(self._socket)
        super().connection_lost(exc)

    def _check_handshake(self) -> None:
        if self._connection.transport is None:
            why = f"closed, since its TLS handshake took over {self._table.limits.handshake_s:g} s."
            self._table.warn("handshake", self._socket, why)
            self._table.abort(self._socket)
