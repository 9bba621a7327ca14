"""The coordinator's process: the control channel and the API on one event loop."""

import asyncio
import contextlib
import gc
import logging
import secrets
import signal

import uvloop

from coordinator.api.served_model import ServedModel
from coordinator.api.server import serve_http
from coordinator.cluster import Cluster
from coordinator.service import CoordinatorService
from coordinator.settings import ClusterOptions
from kv_transfer.channel import CoordinatorChannel
from kv_transfer.cluster_key import read_key
from kv_transfer.protocol.messages import NodeInfo
from kv_transfer.transports.shm import host_id
from paged_engine.checkpoint import Checkpoint
from paged_engine.options import EngineOptions
from splitserve.launch.launcher_link import LauncherLink
from splitserve.listeners import Listeners
from splitserve.offer import offer_of, served_revision
from splitserve.pool_size import model_len
from splitserve.ready_message import api_url, join_command, ready_message
from splitserve.server_access import load_access, warn_of_gaps
from splitserve.server_options import ServerOptions

log = logging.getLogger(__name__)


def run_coordinator(
    listeners: Listeners,
    server: ServerOptions,
    options: ClusterOptions,
    engine: EngineOptions,
    min_nodes: int,
    launcher: LauncherLink | None,
) -> None:
    """Serve until SIGINT, or until the requests that are live at a SIGTERM have ended."""
    key = read_key(server.cluster_key_file)
    access = load_access(server)
    warn_of_gaps(server, access, listeners.http.getsockname()[0])
    checkpoint = Checkpoint.open(engine, weights=False)
    max_model_len = model_len(engine, checkpoint.config.max_position_embeddings)
    model = ServedModel.load(
        name=server.served_model_name or engine.model,
        root=engine.model,
        folder=checkpoint.folder,
        tokenizer_folder=checkpoint.tokenizer_folder,
        vocab_size=checkpoint.config.vocab_size,
        chat_template=server.chat_template,
        generation_config=server.generation_config,
        tool_call_parser=server.tool_call_parser,
        reasoning_parser=server.reasoning_parser,
    )
    revision = served_revision(engine) | {"tokenizer": checkpoint.tokenizer_fingerprint}
    cluster = Cluster(secrets.randbits(62), options, offer_of(engine, options.transport), revision)
    url = api_url(listeners.url, server)
    if launcher is None:
        log.info("listening on %s; start nodes with: %s", url, join_command(listeners.control_addresses, key))

    def on_silent_node(node: NodeInfo) -> None:
        if launcher and node.host == host_id():
            launcher.tell("silent_node", node.pid)

    async def announce(service: CoordinatorService) -> None:
        await service.started.wait()
        gc.freeze()  # or a full collection would walk all of transformers, and stall every stream
        if service.max_model_len < max_model_len:
            log.warning("the smallest KV pool limits a request to %s tokens", f"{service.max_model_len:,}")
        message = ready_message(listeners.url, server, engine.model, chats=model.template.exists)
        if launcher:
            launcher.tell("ready", message)
        else:
            print(message, flush=True)

    async def serve(channel: CoordinatorChannel) -> None:
        service = CoordinatorService(
            cluster,
            channel,
            options,
            max_model_len=max_model_len,
            min_nodes=min_nodes,
            on_silent_node=on_silent_node,
        )
        stop, closing = _watch_signals(options.shutdown_timeout)
        async with asyncio.TaskGroup() as group:
            background = [group.create_task(service.run()), group.create_task(announce(service))]
            await serve_http(model, service, listeners.http, stop, closing, access)
            for task in background:
                task.cancel()

    with contextlib.closing(CoordinatorChannel(listeners.control, key)) as channel:
        uvloop.run(serve(channel))
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)


def _watch_signals(timeout_s: float) -> tuple[asyncio.Event, asyncio.Event]:
    """The `stop` and `closing` of `serve_http`."""
    loop, stop, closing = asyncio.get_running_loop(), asyncio.Event(), asyncio.Event()

    def on_sigterm() -> None:
        if closing.is_set():
            stop.set()
        else:
            log.info("shutting down: live requests have %g s to finish. Signal again to stop now.", timeout_s)
            closing.set()
            loop.call_later(timeout_s, stop.set)

    loop.add_signal_handler(signal.SIGTERM, on_sigterm)
    loop.add_signal_handler(signal.SIGINT, stop.set)
    return stop, closing
