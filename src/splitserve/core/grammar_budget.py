"""What one request's grammar may cost a node."""

from typing import NamedTuple


class GrammarBudget(NamedTuple):
    """Times are processor time, so that a busy machine gives the same verdict."""

    token_s: float = 0.02
    """For the mask of each token."""
    reserve_s: float = 2.5
    """What masks may take beyond that, together. Quicker ones fill it again."""
    compile_s: float = 15.0
    """Well above what the API lets through."""
    memory_bytes: int = 384 << 20

    def __str__(self) -> str:
        return (
            f"{self.token_s * 1000:g} ms of processor time a token, with {self.reserve_s:g} s in reserve, "
            f"and {self.memory_bytes >> 20} MiB of memory"
        )
