"""Starts a coordinator and its nodes, and leaves none behind."""

import logging

from coordinator.settings import ClusterOptions
from paged_engine.checkpoint import Checkpoint
from paged_engine.options import EngineOptions
from splitserve.command.flags import to_flags
from splitserve.launch.child import Child
from splitserve.launch.layout import Layout
from splitserve.launch.supervisor import STOP_S, Supervisor, exit_on_signals, ignore_signals
from splitserve.listeners import Listeners
from splitserve.logs import log_to_stderr
from splitserve.pool_size import model_len
from splitserve.ready_message import ready_message
from splitserve.server_options import ServerOptions

log = logging.getLogger(__name__)


def launch(
    layout: Layout, server: ServerOptions, cluster: ClusterOptions, engine: EngineOptions, control_port: int
) -> None:
    """Serve until SIGINT or SIGTERM. A failure before the cluster is first ready raises `SetupError`."""
    log_to_stderr("serve")
    exit_on_signals()
    # The launcher keeps both sockets, so that the ports survive a restart of the coordinator.
    listeners = Listeners.bind(server.host, server.port, control_port)
    log.info("fetching %s", engine.model)
    model_len(engine, Checkpoint.open(engine).config.max_position_embeddings)
    if layout.remark:
        log.info(layout.remark)

    http, control = listeners.http.fileno(), listeners.control.fileno()
    coordinator = ["coordinator", engine.model, *to_flags(engine, exclude={"model"})]
    coordinator += [*to_flags(server), *to_flags(cluster), f"--min-nodes={len(layout.nodes)}"]
    node = ["node", f"--coordinator={listeners.control_address}", f"--nodes-on-host={len(layout.nodes)}"]
    children: list[Child] = []
    try:
        descriptors = [f"--http-fd={http}", f"--control-fd={control}"]
        children.append(Child("coordinator", coordinator + descriptors, (http, control)))
        for index, (role, threads, gpu, gpu_share) in enumerate(layout.nodes):
            own = [f"--role={role}", f"--node-id=node-{index}", f"--threads={threads}"]
            if gpu is not None:
                # Every node sees every card under the same number, which CUDA IPC relies on.
                utilization = engine.gpu_memory_utilization * gpu_share
                own += [f"--device=cuda:{gpu}", f"--gpu-memory-utilization={utilization}"]
            children.append(Child(f"node-{index}", node + own))
        message = ready_message(listeners.url, server.served_model_name or engine.model)
        Supervisor(children, message, cluster.shutdown_timeout).run()
    finally:
        ignore_signals()
        for child in children:
            child.stop(STOP_S)
        for child in children:
            child.process.wait()
