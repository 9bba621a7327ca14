"""Many decoding steps as one event. While a batch stays the same, its steps decide nothing."""

import math
import random
from statistics import NormalDist
from typing import NamedTuple

from paged_engine.core.scheduler import Scheduler
from paged_engine.core.sequence import Token
from paged_engine.core.step import Chunk

WORD, END = Token(1), Token(0)
"""The model writes the first until an output is as long as its seed, and then the second."""

_LONGEST_S = 1.0
"""How far the coordinator's count of a node's tokens may lag."""


class Skipped(NamedTuple):
    """Steps that each gave every one of `attempts` a token."""

    attempts: list[int]
    steps: int
    first_at: float
    last_at: float
    longest_s: float


def steps_alike(scheduler: Scheduler, chunks: list[Chunk], step_s: float) -> int:
    """How many steps, from this one on, would have the same sequences and need no eviction."""
    steps = int(_LONGEST_S / step_s)
    for sequence, start, stop in chunks:
        output = stop - sequence.prompt_len
        if stop - start > 1 or output < 1 or stop < len(sequence.tokens) or sequence.leaving:
            return 1
        steps = min(steps, (sequence.params.seed or 0) - output)
    if steps < 2 or len(chunks) != sum(not sequence.receiving for sequence in scheduler.sequences):
        return 1
    return steps if len(chunks) * scheduler.pool.blocks_for(steps) <= scheduler.pool.available else 1


def skip(scheduler: Scheduler, chunks: list[Chunk], steps: int) -> list[Chunk]:
    """Run that many steps of the batch, and return the step that follows."""
    pool, words = scheduler.pool, [WORD.id] * steps
    for sequence, start, stop in chunks:
        sequence.tokens += words
        if missing := pool.blocks_for(stop + steps) - len(sequence.block_table):
            sequence.block_table += pool.allocate(missing)
        scheduler.advance(sequence, start + steps)
    return [Chunk(sequence, start + steps, stop + steps) for sequence, start, stop in chunks]


def longest_of(steps: int, step_s: float, noise: float, pick: random.Random) -> float:
    """A draw of the longest among that many noisy steps."""
    quantile = min(max(pick.random() ** (1 / steps), 1e-9), 1 - 1e-9)
    return step_s * math.exp(noise * NormalDist().inv_cdf(quantile))
