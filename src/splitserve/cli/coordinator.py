"""`splitserve coordinator`."""

import contextlib
import json
from typing import Annotated

import typer

from splitserve.cli.configured import ConfigFile
from splitserve.cli.process_flags import DEFAULT_CONTROL_PORT, MODEL_HELP, Descriptor, with_server_flags
from splitserve.coordinator.settings import ClusterOptions
from splitserve.launch.settings.server_options import ServerOptions
from splitserve.options import DEFAULT_MODEL, EngineOptions
from splitserve.process.launcher_link import launcher_link


@with_server_flags
def coordinator(
    server: ServerOptions,
    cluster: ClusterOptions,
    engine: EngineOptions,
    model: Annotated[str, typer.Argument(help=MODEL_HELP)] = DEFAULT_MODEL,
    control_port: Annotated[
        int, typer.Option(min=0, max=65535, help="The port that nodes join on.")
    ] = DEFAULT_CONTROL_PORT,
    min_nodes: Annotated[int, typer.Option(min=1, help="Refuse requests until this many have joined.")] = 1,
    config: ConfigFile = None,
    launcher_fd: Descriptor = None,
    requests_fd: Descriptor = None,
    control_fd: Descriptor = None,
    snapshot: Annotated[str | None, typer.Option(hidden=True)] = None,
    held_model: Annotated[str, typer.Option(hidden=True)] = "{}",
) -> None:
    """Start only the API and the coordinator. Its engine flags are defaults for the nodes that join."""
    with launcher_link(launcher_fd, "coordinator") as launcher, contextlib.ExitStack() as stack:
        from splitserve.launch.coordinator_process import Launch, run_coordinator
        from splitserve.launch.listeners import Listeners
        from splitserve.process.snapshot import Snapshot
        from splitserve.protocol.cluster_key import read_key

        key = read_key(server.cluster_key_file)
        if requests_fd is not None and control_fd is not None and snapshot is not None:
            listeners, files = Listeners.inherit(requests_fd, control_fd), Snapshot.read(snapshot)
        else:
            from splitserve.launch.launcher import launch_without_nodes, listen_for_nodes
            from splitserve.launch.take_snapshot import take_snapshot
            from splitserve.models.checkpoint.checkpoint import Checkpoint

            listeners = listen_for_nodes(server, control_port, key)
            if server.api_server_count:
                launch_without_nodes(listeners, key, server, cluster, engine, min_nodes)
                return
            checkpoint = Checkpoint.open(engine, weights=False)
            files, server = stack.enter_context(take_snapshot(checkpoint, engine, server))
        with files.naming_originals():
            launch = Launch(key, files, json.loads(held_model))
            run_coordinator(listeners, launch, server, cluster, engine, min_nodes, launcher)
