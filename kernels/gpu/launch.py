"""A kernel launch as a value, so that the same settings can be run, or compiled with no GPU at hand."""

from dataclasses import dataclass
from typing import Any, NamedTuple


class Card(NamedTuple):
    """What the choice of tiles may depend on."""

    architecture: str
    """Such as sm_90 or gfx942."""
    multiprocessors: int
    shared_memory_bytes: int
    """The most that one program may use."""


@dataclass(frozen=True)
class Launch:
    kernel: Any
    grid: tuple[int, ...]
    arguments: dict[str, Any]
    """By parameter name, compile-time constants included."""
    num_warps: int = 4
    num_stages: int = 2

    def run(self) -> None:
        self.kernel[self.grid](**self.arguments, num_warps=self.num_warps, num_stages=self.num_stages)
