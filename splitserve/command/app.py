"""The subcommands and their flags."""

import os
from typing import Annotated, Literal

import typer

import splitserve
from coordinator.settings import ClusterOptions
from kv_transfer.protocol.messages import Role
from paged_engine.options import DEFAULT_MODEL, EngineOptions
from splitserve.api_key import KEY_VARIABLE
from splitserve.command.bench import BenchCommand, bench
from splitserve.command.client_options import ClientOptions
from splitserve.command.compare import compare
from splitserve.command.configured import ConfigFile, ConfiguredCommand
from splitserve.command.flags import NodeCount, flags_from
from splitserve.command.planning import plan, profile, simulate
from splitserve.command.run_batch import run_batch
from splitserve.launch.launcher_link import launcher_link
from splitserve.server_options import KEY_FILE_HELP, ServerOptions

DEFAULT_URL = "http://127.0.0.1:8000"
DEFAULT_CONTROL_PORT = 8100

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={
        "max_content_width": 110,
        "help_option_names": ["-h", "--help"],
        "token_normalize_func": lambda flag: flag.replace("_", "-"),
    },
)

MODEL_HELP = "A Hugging Face model id, or a folder."
Descriptor = Annotated[int | None, typer.Option(hidden=True)]
"""A socket that the launcher has passed down."""
Url = Annotated[str, typer.Option(help="The server's address.")]

with_server_flags = flags_from(server=ServerOptions, cluster=ClusterOptions, engine=EngineOptions)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(splitserve.__version__)
        raise typer.Exit


@app.callback()
def _splitserve(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """An LLM server that reads prompts and writes tokens on separate nodes."""


@app.command(cls=ConfiguredCommand)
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
    config: ConfigFile = None,
    launcher_fd: Descriptor = None,
) -> None:
    """Start a coordinator and its nodes on this machine: one prefill and one decode node by default."""
    from splitserve.launch.launcher import launch
    from splitserve.launch.layout import lay_out, usable_cores, usable_gpus
    from splitserve.server_access import load_access

    with launcher_link(launcher_fd, "serve"):
        if keys := load_access(server).keys:
            # For the coordinator's process to inherit. Any user can read a command line.
            os.environ[KEY_VARIABLE] = " ".join(keys)
        layout = lay_out(
            prefill_nodes, decode_nodes, mixed_nodes, usable_cores(), engine.threads, usable_gpus(engine)
        )
        launch(layout, server, cluster, engine, control_port)


@app.command(cls=ConfiguredCommand)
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
    http_fd: Descriptor = None,
    control_fd: Descriptor = None,
) -> None:
    """Start only the API and the coordinator. Its engine flags are defaults for the nodes that join."""
    with launcher_link(launcher_fd, "coordinator") as launcher:
        from splitserve.coordinator_process import run_coordinator
        from splitserve.listeners import Listeners

        if http_fd is None or control_fd is None:
            listeners = Listeners.bind(server, control_port)
        else:
            listeners = Listeners.inherit(http_fd, control_fd)
        run_coordinator(listeners, server, cluster, engine, min_nodes, launcher)


@app.command(cls=ConfiguredCommand)
@flags_from(engine=EngineOptions)
def node(
    engine: EngineOptions,
    role: Annotated[Role, typer.Option(help="Read prompts, write tokens, or both.", show_default=False)],
    model: Annotated[str | None, typer.Argument(help=f"{MODEL_HELP} Default: the coordinator's.")] = None,
    coordinator: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="The coordinator's host and its --control-port.")
    ] = f"127.0.0.1:{DEFAULT_CONTROL_PORT}",
    node_id: Annotated[str | None, typer.Option(help="Its name in /cluster. Default: node-N.")] = None,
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
    config: ConfigFile = None,
    launcher_fd: Descriptor = None,
) -> None:
    """Start one node and join it to a coordinator, whose engine flags it takes unless given its own."""
    with launcher_link(launcher_fd, node_id or f"{role} node") as launcher:
        from splitserve.node.addresses import NodeAddresses, plan_network

        network = plan_network(NodeAddresses(coordinator, kv_host, kv_port, advertise, cluster_key_file))

        from splitserve.node.process import run_node  # only now, since importing torch takes seconds

        run_node(role, coordinator, network, engine, node_id, nodes_on_host, launcher)


@app.command()
@flags_from(client=ClientOptions)
def status(
    client: ClientOptions,
    url: Url = DEFAULT_URL,
    as_json: Annotated[bool, typer.Option("--json", help="Print /cluster as it is.")] = False,
) -> None:
    """Show a running server's bottleneck, latency, nodes and links."""
    from splitserve.client.status import show_status

    show_status(url, as_json, client.credentials)


@app.command()
@flags_from(client=ClientOptions)
def drain(
    client: ClientOptions,
    node: Annotated[str, typer.Argument(help="Its id, as `splitserve status` shows it.")],
    url: Url = DEFAULT_URL,
    force: Annotated[bool, typer.Option("--force", help="Even if no other node is ready.")] = False,
    wait: Annotated[bool, typer.Option(help="Wait until it has left the cluster.")] = True,
) -> None:
    """Have a node pass its sequences to the others, with their KV, and exit."""
    from splitserve.client.drain import drain_node

    drain_node(url, node, force=force, wait=wait, credentials=client.credentials)


@app.command()
@flags_from(client=ClientOptions)
def role(
    client: ClientOptions,
    node: Annotated[str, typer.Argument(help="Its id, as `splitserve status` shows it.")],
    role: Annotated[
        Literal["prefill", "decode", "mixed", "auto"], typer.Argument(help="auto unpins the node.")
    ],
    url: Url = DEFAULT_URL,
) -> None:
    """Pin a node to a role. It finishes the sequences that it has."""
    from splitserve.client.role import set_role

    set_role(url, node, role, client.credentials)


@app.command()
@flags_from(client=ClientOptions)
def chat(
    client: ClientOptions,
    url: Url = DEFAULT_URL,
    model_name: Annotated[str | None, typer.Option(help="Default: the first that the server lists.")] = None,
    system_prompt: Annotated[str | None, typer.Option(help="A system message to begin with.")] = None,
    quick: Annotated[
        str | None, typer.Option("--quick", "-q", help="Send this one message and exit.")
    ] = None,
) -> None:
    """Chat with a running server in the terminal."""
    from splitserve.client.chat import run_chat

    run_chat(url, model_name, system_prompt, quick, client.credentials)


app.command(cls=ConfiguredCommand)(run_batch)
app.command(cls=BenchCommand)(bench)
app.command()(profile)
app.command()(simulate)
app.command()(plan)
app.command()(compare)
