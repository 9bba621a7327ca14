"""Decode first, and read prompts only in the time that running streams can spare."""

from typing import Self

from paged_engine.core.cost_model import CostModel
from paged_engine.core.policy import LONGEST_STEP_S, fill_step
from paged_engine.core.sequence import Sequence
from paged_engine.core.step import Chunk

_MIXED_STEP_S = 0.1


class DecodePolicy:
    """Prompt work may stretch a decoding step to twice its time, or to `step_s` if that is longer.

    On a decode node such work is rare: a preempted sequence, or one whose transfer failed.
    """

    def __init__(self, cost: CostModel, step_s: float = 0.0) -> None:
        self._cost = cost
        self._step_s = step_s

    @classmethod
    def mixed(cls, cost: CostModel) -> Self:
        """The policy of a node that reads its own prompts."""
        return cls(cost, _MIXED_STEP_S)

    def headroom(self, decoding: int) -> int:
        """A block for each running sequence, so that a grant is not evicted by the very next step."""
        return decoding

    def prompt_chunks(self, decodes: list[Chunk], behind: list[Sequence], tokens: int) -> list[Chunk]:
        decode_s = self._cost.seconds(decodes)
        step_s = max(2 * decode_s, self._step_s if decodes else LONGEST_STEP_S)
        return fill_step(behind, tokens, step_s - decode_s, self._cost)
