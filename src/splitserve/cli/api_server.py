"""`splitserve api-server`, which only the launcher runs."""

import socket
from typing import Annotated

import typer

from splitserve.cli.flags import flags_from
from splitserve.cli.process_flags import MODEL_HELP, Descriptor
from splitserve.launch.settings.server_options import ServerOptions
from splitserve.options import EngineOptions
from splitserve.process.launcher_link import launcher_link


@flags_from(server=ServerOptions, engine=EngineOptions)
def api_server(
    server: ServerOptions,
    engine: EngineOptions,
    model: Annotated[str, typer.Argument(help=MODEL_HELP)],
    snapshot: Annotated[str, typer.Option(help="The folder of the model's files as they were at launch.")],
    name: Annotated[str, typer.Option(help="Its name in the log.")],
    http_fd: Annotated[int, typer.Option(help="The socket that it shares with the other API processes.")],
    coordinator_socket: Annotated[str, typer.Option(help="The name of the coordinator's Unix socket.")],
    shutdown_timeout: Annotated[float, typer.Option(help="Seconds that live requests get after SIGTERM.")],
    launcher_fd: Descriptor = None,
) -> None:
    """One of the processes of --api-server-count."""
    with launcher_link(launcher_fd, name) as launcher:
        from splitserve.launch.api_process import run_api
        from splitserve.process.snapshot import Snapshot

        listener, files = socket.socket(fileno=http_fd), Snapshot.read(snapshot)
        with files.naming_originals():
            run_api(listener, coordinator_socket, server, engine, files, shutdown_timeout, launcher)
