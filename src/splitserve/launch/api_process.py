"""An API process: HTTP and text, for a coordinator in another process."""

import asyncio
import socket

import uvloop

from splitserve.coordinator.remote.backend import RemoteBackend
from splitserve.engine.sizing.pool_size import model_len
from splitserve.launch.api_server import ApiServer
from splitserve.launch.settings.server_options import ServerOptions
from splitserve.options import EngineOptions
from splitserve.process.launcher_link import LauncherLink, keep_pulsing
from splitserve.process.snapshot import Snapshot
from splitserve.process.stop_signals import ignore_signals

_FROZEN_S = 60.0
"""Killing an API process ends its streams, so it is given far longer than any request can hold it up."""


def run_api(
    listener: socket.socket,
    coordinator_socket: str,
    server: ServerOptions,
    engine: EngineOptions,
    snapshot: Snapshot,
    shutdown_timeout_s: float,
    launcher: LauncherLink | None,
) -> None:
    checkpoint = snapshot.open_checkpoint()
    max_model_len = model_len(engine, checkpoint.config.max_position_embeddings)
    api = ApiServer(listener, server, engine, checkpoint)

    async def serve() -> None:
        backend = RemoteBackend(coordinator_socket, max_model_len)
        async with asyncio.TaskGroup() as group:
            background = [
                group.create_task(job) for job in (backend.run(), keep_pulsing(launcher, _FROZEN_S))
            ]
            await api.serve(backend, backend.started, shutdown_timeout_s, launcher)
            for task in background:
                task.cancel()

    uvloop.run(serve())
    ignore_signals()
