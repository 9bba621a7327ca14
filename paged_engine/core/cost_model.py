"""How long a step takes, so that a policy can spend time rather than tokens."""

import math
from dataclasses import dataclass

from paged_engine.core.step import Chunk

_LEARNING_RATE = 0.2


@dataclass(slots=True)
class CostModel:
    """A step costs a fixed time, plus a time for each token, plus one for each query and key that meet."""

    step_s: float
    token_s: float
    pair_s: float

    def seconds(self, chunks: list[Chunk]) -> float:
        return self.step_s + sum(self.chunk_seconds(start, stop) for _, start, stop in chunks)

    def chunk_seconds(self, start: int, stop: int) -> float:
        return (stop - start) * (self.token_s + self.pair_s * (start + stop) / 2)

    def tokens_within(self, start: int, seconds: float) -> int:
        """The most tokens from position `start` on that add no more than `seconds` to a step."""
        if seconds <= 0:
            return 0
        first_token_s = self.token_s + self.pair_s * start
        return int(2 * seconds / (first_token_s + math.sqrt(first_token_s**2 + 2 * self.pair_s * seconds)))

    def observe(self, chunks: list[Chunk], seconds: float) -> None:
        """Move towards a measured step, each term by its share of the prediction.

        The error is clipped, because one pause of the process says nothing about the next step.
        """
        predicted = self.seconds(chunks)
        error = _LEARNING_RATE * (min(max(seconds / predicted, 0.5), 2.0) - 1)
        fixed = self.step_s / predicted
        per_token = self.token_s * sum(stop - start for _, start, stop in chunks) / predicted
        self.step_s *= 1 + error * fixed
        self.token_s *= 1 + error * per_token
        self.pair_s *= 1 + error * (1 - fixed - per_token)
