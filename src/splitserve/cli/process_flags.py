"""What the commands that start a cluster's processes have in common."""

from typing import Annotated

import typer

from splitserve.cli.flags import flags_from
from splitserve.coordinator.settings import ClusterOptions
from splitserve.launch.settings.server_options import ServerOptions
from splitserve.options import EngineOptions

DEFAULT_CONTROL_PORT = 8100
MODEL_HELP = "A Hugging Face model id, or a folder."

Descriptor = Annotated[int | None, typer.Option(hidden=True)]
"""A socket that the launcher has passed down."""

with_server_flags = flags_from(server=ServerOptions, cluster=ClusterOptions, engine=EngineOptions)
