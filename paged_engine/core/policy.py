"""The part of scheduling that differs between roles."""

from typing import Protocol

from paged_engine.core.cost_model import CostModel
from paged_engine.core.sequence import Sequence
from paged_engine.core.step import Chunk

LONGEST_STEP_S = 0.4
"""A node hears of cancels and new work only between steps, so even an undisturbed step ends by then."""

_FEWEST_TOKENS = 8
"""A step reads this much of a prompt whatever the time, so that no prompt starves."""


class Policy(Protocol):
    def headroom(self, decoding: int) -> int:
        """Blocks that a newcomer must leave available for that many older, decoding sequences."""

    def prompt_chunks(self, decodes: list[Chunk], behind: list[Sequence], tokens: int) -> list[Chunk]:
        """What a step that holds `decodes` also computes of `behind` (oldest first), in at most `tokens`."""


def fill_step(behind: list[Sequence], tokens: int, seconds: float, cost: CostModel) -> list[Chunk]:
    """Take from each sequence in turn until the tokens or the time run out."""
    chunks: list[Chunk] = []
    for sequence in behind:
        start = sequence.next_position
        affordable = max(cost.tokens_within(start, seconds), 0 if chunks else _FEWEST_TOKENS)
        count = min(sequence.pending, tokens, affordable)
        if count <= 0:
            break
        chunks.append(Chunk(sequence, start, start + count))
        tokens -= count
        seconds -= cost.chunk_seconds(start, start + count)
    return chunks
