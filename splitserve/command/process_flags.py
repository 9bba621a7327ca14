"""What the commands that start a cluster's processes have in common."""

from typing import Annotated

import typer

from coordinator.settings import ClusterOptions
from paged_engine.options import EngineOptions
from splitserve.command.flags import flags_from
from splitserve.server_options import ServerOptions

DEFAULT_CONTROL_PORT = 8100
MODEL_HELP = "A Hugging Face model id, or a folder."

Descriptor = Annotated[int | None, typer.Option(hidden=True)]
"""A socket that the launcher has passed down."""

with_server_flags = flags_from(server=ServerOptions, cluster=ClusterOptions, engine=EngineOptions)
