"""`splitserve serve`."""

from typing import Annotated

import typer

from splitserve.cli.configured import ConfigFile
from splitserve.cli.flags import NodeCount
from splitserve.cli.process_flags import MODEL_HELP, Descriptor, with_server_flags
from splitserve.coordinator.settings import ClusterOptions
from splitserve.launch.settings.server_options import ServerOptions
from splitserve.options import DEFAULT_MODEL, EngineOptions
from splitserve.process.launcher_link import launcher_link


@with_server_flags
def serve(
    server: ServerOptions,
    cluster: ClusterOptions,
    engine: EngineOptions,
    model: Annotated[str, typer.Argument(help=MODEL_HELP)] = DEFAULT_MODEL,
    prefill_nodes: NodeCount = None,
    decode_nodes: NodeCount = None,
    mixed_nodes: NodeCount = None,
    control_port: Annotated[
        int, typer.Option(min=0, max=65535, help="The port that nodes join on. 0 takes any that is free.")
    ] = 0,
    ray: Annotated[
        str | None,
        typer.Option(
            metavar="ADDRESS", help="Run the nodes on this Ray cluster: its head's HOST:PORT, or auto."
        ),
    ] = None,
    config: ConfigFile = None,
    launcher_fd: Descriptor = None,
) -> None:
    """Start a coordinator and its nodes, here or on Ray: one prefill and one decode node by default."""
    from splitserve.launch.launcher import launch
    from splitserve.launch.layout import lay_out, usable_cores, usable_gpus
    from splitserve.launch.nodes import LocalNodes, Nodes
    from splitserve.launch.ray.nodes import nodes_on_ray

    with launcher_link(launcher_fd, "serve"):
        counts = prefill_nodes, decode_nodes, mixed_nodes
        nodes: Nodes
        if ray is None:
            layout = lay_out(*counts, usable_cores(), engine.threads, usable_gpus(engine), engine.ranks_of)
            nodes = LocalNodes(layout, engine, lend_cores=cluster.adaptive)
        else:
            nodes, server = nodes_on_ray(ray, counts, server, engine, cluster.node_timeout_s)
        launch(nodes, server, cluster, engine, control_port)
