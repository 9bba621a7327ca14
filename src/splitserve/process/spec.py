"""What one process is to do. A launcher sends it to a child, and a command builds it from its flags."""

from abc import abstractmethod
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, PlainSerializer

from splitserve.process.launcher_link import LauncherLink

ClusterKey = Annotated[
    bytes,
    PlainSerializer(lambda key: key.hex()),
    BeforeValidator(lambda key: bytes.fromhex(key) if isinstance(key, str) else key),
]


class ProcessSpec(BaseModel):
    """A child gets only the fields that were set, and inherits the sockets of those that end in `_fd`."""

    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True, defer_build=True)

    name: str
    """In the log, and in `ps`."""

    @abstractmethod
    def run(self, launcher: LauncherLink | None) -> None:
        """Be that process. It imports its own code only now, since that can take seconds."""
