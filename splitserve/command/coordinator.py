"""`splitserve coordinator`."""

from typing import Annotated

import typer

from coordinator.settings import ClusterOptions
from paged_engine.options import DEFAULT_MODEL, EngineOptions
from splitserve.command.configured import ConfigFile
from splitserve.command.process_flags import DEFAULT_CONTROL_PORT, MODEL_HELP, Descriptor, with_server_flags
from splitserve.launch.launcher_link import launcher_link
from splitserve.server_options import ServerOptions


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
) -> None:
    """Start only the API and the coordinator. Its engine flags are defaults for the nodes that join."""
    with launcher_link(launcher_fd, "coordinator") as launcher:
        from splitserve.coordinator_process import run_coordinator
        from splitserve.listeners import Listeners

        if requests_fd is not None and control_fd is not None:
            listeners = Listeners.inherit(requests_fd, control_fd)
        else:
            from splitserve.launch.launcher import launch_without_nodes, listen_for_nodes

            listeners = listen_for_nodes(server, control_port)
            if server.api_server_count:
                launch_without_nodes(listeners, server, cluster, engine, min_nodes)
                return
        run_coordinator(listeners, server, cluster, engine, min_nodes, launcher)
