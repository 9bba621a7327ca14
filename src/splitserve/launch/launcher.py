"""Starts a coordinator, its API processes and its nodes, and leaves none behind."""

import contextlib
import logging
import os
from collections.abc import Callable
from functools import partial

from splitserve.cli.flags import to_flags
from splitserve.coordinator.remote.wire import listen
from splitserve.coordinator.settings import ClusterOptions
from splitserve.engine.sizing.pool_size import model_len
from splitserve.errors import SetupError
from splitserve.launch.child import Child
from splitserve.launch.key_file import key_flag, key_in_memory
from splitserve.launch.listeners import Listeners, plain_url
from splitserve.launch.nodes import Nodes
from splitserve.launch.ready_message import api_url, join_command
from splitserve.launch.settings.server_access import export_keys, load_access, warn_of_gaps
from splitserve.launch.settings.server_options import ServerOptions
from splitserve.launch.supervisor import COORDINATOR, STOP_S, Supervisor, exit_on_signals
from splitserve.launch.take_snapshot import take_snapshot
from splitserve.models.checkpoint.checkpoint import Checkpoint
from splitserve.options import EngineOptions
from splitserve.process.logs import log_to_stderr
from splitserve.process.stop_signals import ignore_signals
from splitserve.protocol.cluster_key import read_key
from splitserve.protocol.network import split_address
from splitserve.protocol.user_key import user_key

log = logging.getLogger(__name__)


def launch(
    nodes: Nodes, server: ServerOptions, cluster: ClusterOptions, engine: EngineOptions, control_port: int
) -> None:
    """Serve until SIGINT or SIGTERM. A failure before the cluster is first ready raises `SetupError`."""
    log_to_stderr("serve")
    exit_on_signals()
    key = read_key(server.cluster_key_file)
    # The launcher keeps every listening socket, so that the ports survive a restart of any child.
    listeners = Listeners.bind(server, control_port)
    warn_of_gaps(server, load_access(server), listeners.requests.getsockname()[0])
    # Its own nodes join where others do, so they listen on an address that others can reach.
    address, *others = listeners.control_addresses
    if others:
        raise SetupError(
            f"--control-host {server.control_host} leaves open which address this host's nodes should "
            f"advertise. Give one of: {', '.join(split_address(each)[0] for each in (address, *others))}."
        )
    if key is not None:
        log.info("more nodes can join with: %s", join_command([address], key))
    key = key or user_key()
    log.info("fetching %s", engine.model)
    checkpoint = Checkpoint.open(engine)
    model_len(engine, checkpoint.config.max_position_embeddings)
    if nodes.remark:
        log.info(nodes.remark)
    _supervise(
        listeners, key, checkpoint, server, cluster, engine, nodes.count, partial(nodes.start, address)
    )


def listen_for_nodes(server: ServerOptions, control_port: int, key: bytes | None) -> Listeners:
    """The sockets of a coordinator whose nodes someone else starts."""
    listeners = Listeners.bind(server, control_port)
    warn_of_gaps(server, load_access(server), listeners.requests.getsockname()[0])
    url = api_url(plain_url(listeners.requests), server)
    log.info("listening on %s; start nodes with: %s", url, join_command(listeners.control_addresses, key))
    return listeners


def launch_without_nodes(
    listeners: Listeners,
    key: bytes | None,
    server: ServerOptions,
    cluster: ClusterOptions,
    engine: EngineOptions,
    min_nodes: int,
) -> None:
    """Like `launch`."""
    exit_on_signals()
    key, checkpoint = key or user_key(), Checkpoint.open(engine, weights=False)
    _supervise(listeners, key, checkpoint, server, cluster, engine, min_nodes, lambda *_: None)


def _supervise(
    listeners: Listeners,
    key: bytes,
    checkpoint: Checkpoint,
    server: ServerOptions,
    cluster: ClusterOptions,
    engine: EngineOptions,
    min_nodes: int,
    start_nodes: Callable[[int, list[Child]], None],
) -> None:
    """Children get copies of the key and of the model's small files, since the originals may change."""
    export_keys(load_access(server))
    count = 1 if server.api_server_count is None else server.api_server_count
    http, control = listeners.requests.fileno(), listeners.control.fileno()
    with contextlib.ExitStack() as stack:
        snapshot, server = stack.enter_context(take_snapshot(checkpoint, engine, server))
        stack.callback(os.close, key_file := key_in_memory(key))
        hub, hub_name = listen()
        stack.callback(hub.close)
        requests = hub.fileno() if count else http
        common = [engine.model, *to_flags(engine, exclude={"model"}), f"--snapshot={snapshot.folder}"]
        common += to_flags(server, exclude={"cluster_key_file"})
        api = ["api-server", *common, f"--http-fd={http}", f"--coordinator-socket={hub_name}"]
        api.append(f"--shutdown-timeout={cluster.shutdown_timeout}")
        coordinator = ["coordinator", *common, *to_flags(cluster), f"--min-nodes={min_nodes}"]
        coordinator += [f"--requests-fd={requests}", f"--control-fd={control}", key_flag(key_file)]
        children: list[Child] = []
        stack.callback(_stop, children)
        for name in (f"api-{index}" for index in range(count)):
            children.append(Child(name, [*api, f"--name={name}"], (http,)))
        children.append(Child(COORDINATOR, coordinator, (requests, control, key_file)))
        start_nodes(key_file, children)
        Supervisor(children, cluster.shutdown_timeout, api_children=max(count, 1)).run()


def _stop(children: list[Child]) -> None:
    ignore_signals()
    for child in children:
        child.interrupt()
    for child in children:
        child.stop(STOP_S)
    for child in children:
        child.process.wait()
