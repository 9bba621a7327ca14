"""`splitserve node`."""

import socket
from typing import Annotated

import typer

from splitserve.cli.configured import ConfigFile
from splitserve.cli.flags import flags_from
from splitserve.cli.process_flags import DEFAULT_CONTROL_PORT, MODEL_HELP, Descriptor
from splitserve.coordinator.membership.revisions import DEFAULT_NAME, NAME_RULE, is_name
from splitserve.errors import SetupError
from splitserve.launch.settings.server_options import KEY_FILE_HELP
from splitserve.options import EngineOptions
from splitserve.process.launcher_link import launcher_link
from splitserve.protocol.messages import Role


@flags_from(engine=EngineOptions)
def node(
    engine: EngineOptions,
    role: Annotated[Role, typer.Option(help="Read prompts, write tokens, or both.", show_default=False)],
    model: Annotated[str | None, typer.Argument(help=f"{MODEL_HELP} Default: the coordinator's.")] = None,
    coordinator: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="The coordinator's host and its --control-port.")
    ] = f"127.0.0.1:{DEFAULT_CONTROL_PORT}",
    node_id: Annotated[str | None, typer.Option(help="Its name in /cluster. Default: node-N.")] = None,
    revision_name: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="Join as this revision, which may differ from the others in all but its tokenizer.",
        ),
    ] = None,
    nodes_on_host: Annotated[int, typer.Option(min=1, help="How many nodes share this host's memory.")] = 1,
    kv_host: Annotated[
        str | None,
        typer.Option(
            metavar="HOST",
            help="The address to receive KV on. Default: the one that routes to the coordinator.",
        ),
    ] = None,
    kv_port: Annotated[
        int,
        typer.Option(
            min=0, max=65534, help="Its port for zmq; ucx takes the next. 0 takes any that is free."
        ),
    ] = 0,
    advertise: Annotated[
        str | None,
        typer.Option(metavar="HOST[:PORT]", help="What peers dial, if that is not where this node listens."),
    ] = None,
    cluster_key_file: Annotated[str | None, typer.Option(metavar="FILE", help=KEY_FILE_HELP)] = None,
    probe_port: Annotated[
        int | None,
        typer.Option(min=1, max=65535, help="Answer /startup, /ready and /live over HTTP. Default: off."),
    ] = None,
    probe_host: Annotated[
        str | None, typer.Option(metavar="HOST", help="The address for --probe-port. Default: 127.0.0.1.")
    ] = None,
    config: ConfigFile = None,
    launcher_fd: Descriptor = None,
    probe_fd: Descriptor = None,
    weights_at_launch: Annotated[list[str] | None, typer.Option(hidden=True)] = None,
) -> None:
    """Start one node and join it to a coordinator, whose engine flags it takes unless given its own."""
    with launcher_link(launcher_fd, node_id or f"{role} node") as launcher:
        from splitserve.node.addresses import NodeAddresses, plan_network
        from splitserve.node.health import Health
        from splitserve.node.probes import answering, bind_probes

        if revision_name is not None and not is_name(revision_name):
            raise SetupError(f"--revision-name must be {NAME_RULE}.")
        named = None if revision_name == DEFAULT_NAME else revision_name
        health = Health()
        listener = bind_probes(probe_host, probe_port) if probe_fd is None else socket.socket(fileno=probe_fd)
        with answering(listener, health.probes):
            network = plan_network(NodeAddresses(coordinator, kv_host, kv_port, advertise, cluster_key_file))

            from splitserve.node.process import run_node  # only now, since importing torch takes seconds

            run_node(
                role,
                coordinator,
                network,
                engine,
                node_id,
                nodes_on_host,
                launcher,
                health,
                named,
                weights_at_launch,
            )
