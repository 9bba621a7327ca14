"""Starts a coordinator and its nodes, restarts those that fail, and leaves none behind."""

import logging
import select
import signal
import time
from types import FrameType
from typing import Any

from coordinator.settings import ClusterOptions
from paged_engine.checkpoint import Checkpoint
from paged_engine.core.errors import SetupError
from paged_engine.options import EngineOptions
from splitserve.command.flags import to_flags
from splitserve.launch.child import Child
from splitserve.launch.layout import Layout
from splitserve.listeners import Listeners
from splitserve.logs import log_to_stderr
from splitserve.pool_size import model_len
from splitserve.ready_message import ready_message
from splitserve.server_options import ServerOptions

log = logging.getLogger(__name__)

_STOP_S = 3.0
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def launch(
    layout: Layout, server: ServerOptions, cluster: ClusterOptions, engine: EngineOptions, control_port: int
) -> None:
    """Serve until SIGINT or SIGTERM. A failure before the cluster is first ready raises `SetupError`."""
    log_to_stderr("serve")
    for number in _STOP_SIGNALS:
        signal.signal(number, _stop)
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
        _Supervisor(children, message).run()
    finally:
        deadline = time.monotonic() + _STOP_S
        for child in children:
            child.stop(deadline)


def _stop(number: int, frame: FrameType | None) -> None:
    """Unwind to the clean-up, from a download as well as from the supervisor's wait."""
    for each in _STOP_SIGNALS:
        signal.signal(each, signal.SIG_IGN)
    raise SystemExit(0)


class _Supervisor:
    def __init__(self, children: list[Child], message: str) -> None:
        self._children = children
        self._message = message
        self._ready = False

    def run(self) -> None:
        while True:
            running = {child.link: child for child in self._children if child.restart_at is None}
            restarts = [child.restart_at for child in self._children if child.restart_at is not None]
            wait_s = max(min(restarts) - time.monotonic(), 0) if restarts else None
            for link in select.select(list(running), [], [], wait_s)[0]:
                self._hear(running[link])
            for child in self._children:
                if child.restart_at is not None and child.restart_at <= time.monotonic():
                    child.start()

    def _hear(self, child: Child) -> None:
        news = child.read_news()
        if news is None:
            ending = f"{child.name} {child.reap()}"
            if not self._ready:
                raise SetupError(f"{ending} while starting.")
            log.warning("%s; restarting it in %g s", ending, child.schedule_restart())
        for kind, detail in news or ():
            self._act(child, kind, detail)

    def _act(self, child: Child, kind: str, detail: Any) -> None:
        if kind == "ready" and not self._ready:
            self._ready = True
            print(self._message, flush=True)
        elif kind == "error":
            if not self._ready:
                raise SetupError(detail)
            log.error("%s: %s", child.name, detail)
        elif kind == "restart_with":
            child.restart_flags = detail
        elif kind == "silent_node":
            for node in self._children:
                if node.process.pid == detail:
                    node.process.kill()
