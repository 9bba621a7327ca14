"""What the leading rank's runner has the others do."""

from dataclasses import dataclass
from typing import Protocol

from splitserve.core.step import BlockCopy
from splitserve.engine.inputs import Step


@dataclass(frozen=True, slots=True)
class Run:
    steps: list[Step]
    """A step's micro-batches."""


@dataclass(frozen=True, slots=True)
class CopyBlocks:
    copies: list[BlockCopy]


@dataclass(frozen=True, slots=True)
class UseThreads:
    count: int


@dataclass(frozen=True, slots=True)
class WarmUp:
    pass


@dataclass(frozen=True, slots=True)
class MeasureBudget:
    """Answered by the two numbers of `ModelRunner.device_budget`."""


Command = Run | CopyBlocks | UseThreads | WarmUp | MeasureBudget


class CommandChannel(Protocol):
    def broadcast(self, command: Command) -> None:
        """Every rank but the leader executes its commands in turn. It answers all but `Run`."""

    def answers(self) -> list[list[int]]:
        """Wait for each one's next answer."""
