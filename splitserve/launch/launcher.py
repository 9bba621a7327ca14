"""Starts a coordinator and its nodes, and leaves none behind."""

import logging
import os

from coordinator.settings import ClusterOptions
from kv_transfer.cluster_key import read_key
from kv_transfer.network import split_address
from paged_engine.checkpoint import Checkpoint
from paged_engine.core.errors import SetupError
from paged_engine.options import EngineOptions
from splitserve.command.flags import to_flags
from splitserve.launch.child import Child
from splitserve.launch.nodes import Nodes
from splitserve.launch.supervisor import STOP_S, Supervisor, exit_on_signals, ignore_signals
from splitserve.listeners import Listeners
from splitserve.logs import log_to_stderr
from splitserve.pool_size import model_len
from splitserve.ready_message import join_command
from splitserve.server_options import ServerOptions

log = logging.getLogger(__name__)


def launch(
    nodes: Nodes, server: ServerOptions, cluster: ClusterOptions, engine: EngineOptions, control_port: int
) -> None:
    """Serve until SIGINT or SIGTERM. A failure before the cluster is first ready raises `SetupError`."""
    log_to_stderr("serve")
    exit_on_signals()
    key = _shared_key(server.cluster_key_file)
    # The launcher keeps both sockets, so that the ports survive a restart of the coordinator.
    listeners = Listeners.bind(server, control_port)
    # Its own nodes join where others do, so they listen on an address that others can reach.
    address, *others = listeners.control_addresses
    if others:
        raise SetupError(
            f"--control-host {server.control_host} leaves open which address this host's nodes should "
            f"advertise. Give one of: {', '.join(split_address(each)[0] for each in (address, *others))}."
        )
    if key is not None:
        log.info("more nodes can join with: %s", join_command([address], key))
    log.info("fetching %s", engine.model)
    model_len(engine, Checkpoint.open(engine).config.max_position_embeddings)
    if nodes.remark:
        log.info(nodes.remark)

    http, control = listeners.http.fileno(), listeners.control.fileno()
    coordinator = ["coordinator", engine.model, *to_flags(engine, exclude={"model"})]
    coordinator += [*to_flags(server), *to_flags(cluster), f"--min-nodes={nodes.count}"]
    children: list[Child] = []
    try:
        descriptors = [f"--http-fd={http}", f"--control-fd={control}"]
        children.append(Child("coordinator", coordinator + descriptors, (http, control)))
        nodes.start(address, server.cluster_key_file, children)
        Supervisor(children, cluster.shutdown_timeout).run()
    finally:
        ignore_signals()
        for child in children:
            child.stop(STOP_S)
        for child in children:
            child.process.wait()


def _shared_key(path: str | None) -> bytes | None:
    key = read_key(path)
    if path is not None and not os.path.isfile(path):
        raise SetupError(f"--cluster-key-file {path} must be a regular file: each process reads it anew.")
    return key
