"""Several choices from one reading of their prompt.

A *stem* is the prompt without its last token. It is computed and handed over like any sequence, and then
forks. Each choice computes the last position for itself, which gives it logits to sample from.
"""

from splitserve.core.sampling_params import SamplingParams
from splitserve.core.scheduler import Scheduler
from splitserve.core.sequence import Sequence
from splitserve.core.step import BlockCopy


def stem_params(params: SamplingParams) -> SamplingParams:
    """Nothing may end a stem at its token, since a sequence that has ended sends no KV."""
    return SamplingParams(temperature=0, seed=0, max_tokens=2, cache_salt=params.cache_salt)


def fork(scheduler: Scheduler, stem: Sequence | None, choices: list[Sequence]) -> list[BlockCopy]:
    """Replace a stem by its choices. The copies must be made before the next plan.

    They share its full blocks, and each gets a copy of the tail. What the stem has lost to an older sequence,
    and a tail for which no block is free, they compute.
    """
    for choice in choices:
        scheduler.add(choice)
    if stem is None:
        return []
    pool, copies = scheduler.pool, []
    full, in_tail = divmod(stem.computed, pool.block_size)
    for choice in choices:
        choice.block_table, choice.computed = stem.block_table[:full], stem.computed - in_tail
        choice.cached_tokens, choice.block_hashes = stem.cached_tokens, stem.block_hashes[:full]
        pool.retain(choice.block_table)
        if in_tail and (choice is choices[0] or pool.available):
            tail = stem.block_table[full]
            if choice is choices[0]:
                pool.retain([tail])
            else:
                copies.append(BlockCopy(tail, *pool.allocate(1)))
                tail = copies[-1].target
            choice.block_table.append(tail)
            choice.computed = stem.computed
    scheduler.remove(stem)
    return copies
