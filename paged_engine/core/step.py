"""What the scheduler asks of a runner."""

from typing import NamedTuple, Protocol

from paged_engine.core.sequence import Sequence, Token


class Chunk(NamedTuple):
    """One sequence's share of a step: compute positions `start` to `stop`, which all have blocks."""

    sequence: Sequence
    start: int
    stop: int

    @property
    def samples(self) -> bool:
        """Whether the chunk reaches the last known token, so that the step yields the next one."""
        return self.stop == len(self.sequence.tokens)


class Runner(Protocol):
    def run(self, chunks: list[Chunk]) -> list[Token]:
        """Write the chunks' KV, and return one token for each chunk that samples, in order."""
