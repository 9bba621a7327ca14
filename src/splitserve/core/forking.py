"""Several choices from one prefill of their prompt.

A *parent* is the prompt without its last token. It is computed and handed over like any sequence, and then
forks. Each choice computes the last position for itself, which gives it logits to sample from.
"""

from splitserve.core.scheduler import Scheduler
from splitserve.core.sequence import Sequence
from splitserve.core.step import BlockCopy


def fork(scheduler: Scheduler, parent: Sequence | None, choices: list[Sequence]) -> list[BlockCopy]:
    """Replace a parent by its choices. The copies must be made before the next plan.

    They share its full blocks, and each gets a copy of the tail. What the parent has lost to an older
    sequence, and a tail for which no block is free, they compute.
    """
    for choice in choices:
        scheduler.add(choice)
    if parent is None:
        return []
    pool, copies = scheduler.pool, []
    full, in_tail = divmod(parent.computed, pool.block_size)
    for choice in choices:
        choice.block_table, choice.computed = parent.block_table[:full], parent.computed - in_tail
        choice.cached_tokens, choice.block_hashes = parent.cached_tokens, parent.block_hashes[:full]
        pool.retain(choice.block_table)
        if in_tail and (choice is choices[0] or pool.available):
            tail = parent.block_table[full]
            if choice is choices[0]:
                pool.retain([tail])
            else:
                copies.append(BlockCopy(tail, *pool.allocate(1)))
                tail = copies[-1].target
            choice.block_table.append(tail)
            choice.computed = parent.computed
    scheduler.remove(parent)
    return copies
