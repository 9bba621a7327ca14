"""Running the HTTP server inside the coordinator's event loop."""

import asyncio
import contextlib
import socket
from collections.abc import Iterator

import uvicorn

from coordinator.api.app import build_app
from coordinator.api.pipeline import Pipeline
from coordinator.api.served_model import ServedModel
from coordinator.backend import Backend

KEEP_ALIVE_S = 75
"""Longer than the 60 s that proxies commonly keep an idle connection, so that they close it first."""

GOODBYE_S = 0.6
"""How long clients have, at shutdown, to take the error that ends their request."""


class _EmbeddedServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals belong to the process that embeds the server."""
        yield


async def serve_http(
    model: ServedModel, backend: Backend, listener: socket.socket, stop: asyncio.Event
) -> None:
    """Serve on a bound socket until `stop` is set. Then fail the live requests, and close the socket."""
    config = uvicorn.Config(
        build_app(Pipeline(model, backend, stop)),
        http="httptools",
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=KEEP_ALIVE_S,
        timeout_graceful_shutdown=1,
    )
    server = _EmbeddedServer(config)
    serving = asyncio.create_task(server.serve([listener]))
    stopping = asyncio.create_task(stop.wait())
    try:
        await asyncio.wait((serving, stopping), return_when=asyncio.FIRST_COMPLETED)
    finally:
        stopping.cancel()
        server.should_exit = True
        await asyncio.wait((serving,), timeout=GOODBYE_S)
        # What is left are clients that have stopped reading, or have not finished writing.
        for connection in list(server.server_state.connections):
            connection.transport.abort()
        await serving
