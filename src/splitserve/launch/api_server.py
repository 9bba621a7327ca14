"""The API as a process runs it, whether the coordinator is in that process or in another."""

import asyncio
import gc
import socket

from splitserve.api.http.connection_limits import ConnectionLimits
from splitserve.api.server import serve_http
from splitserve.coordinator.backend import Backend
from splitserve.launch.listeners import plain_url
from splitserve.launch.ready_message import ready_message
from splitserve.launch.settings.server_access import load_access
from splitserve.launch.settings.server_options import ServerOptions
from splitserve.models.checkpoint.checkpoint import Checkpoint
from splitserve.options import EngineOptions
from splitserve.process.launcher_link import LauncherLink
from splitserve.process.open_files import allow_connections
from splitserve.process.stop_signals import watch_signals
from splitserve.text.served_model import ServedModel


class ApiServer:
    def __init__(
        self, listener: socket.socket, server: ServerOptions, engine: EngineOptions, checkpoint: Checkpoint
    ) -> None:
        """Blocks, and raises `SetupError`."""
        self._listener = listener
        self._access = load_access(server)
        name, *aliases = server.model_names(engine.model)
        self._model = ServedModel.load(
            name=name,
            aliases=tuple(aliases),
            root=engine.model,
            folder=checkpoint.folder,
            tokenizer_folder=checkpoint.tokenizer_folder,
            vocab_size=checkpoint.config.vocab_size,
            chat_template=server.chat_template,
            generation_config=server.generation_config,
            tool_call_parser=server.tool_call_parser,
            reasoning_parser=server.reasoning_parser,
        )
        chats = self._model.template.exists
        self._ready_message = ready_message(plain_url(listener), server, engine.model, chats=chats)

    async def serve(
        self, backend: Backend, started: asyncio.Event, timeout_s: float, launcher: LauncherLink | None
    ) -> None:
        """Until SIGINT, or until the requests that are live at a SIGTERM have ended."""
        allow_connections(ConnectionLimits.connections)
        stop, closing = watch_signals(timeout_s)
        announcing = asyncio.create_task(self._announce(started, launcher))
        try:
            await serve_http(self._model, backend, self._listener, stop, closing, self._access)
        finally:
            announcing.cancel()

    async def _announce(self, started: asyncio.Event, launcher: LauncherLink | None) -> None:
        await started.wait()
        gc.freeze()  # or a full collection would walk all of transformers, and stall every stream
        if launcher:
            launcher.tell("ready", self._ready_message)
        else:
            print(self._ready_message, flush=True)
