"""Min-p, top-k and top-p for one row, with no sort.

A token's *gap* is how far it lies below the best score, and each filter comes down to a *reach*, the widest
gap allowed. Both are held as the bits of a float32, which are in the same order as the numbers, so one less
than a gap is the reach of all that is strictly better. A pass reads only those groups of tokens whose best is
within reach, and these are usually a few dozen.

Top-p's reach is never found. A token's noise is fixed, so a winner that passes the filter is also the winner
among all that pass. One that fails rules out every token that is no better, and the draw is repeated among
the rest, which takes 1 + ln(1 / top_p) rounds on average.
"""

import triton
import triton.language as tl

from splitserve.kernels.gpu.sampling.records import (
    GROUP,
    MASKED,
    MIN_P,
    TEMPERATURE,
    TOP_K,
    TOP_P,
    floats,
    gumbel_noise,
    noise_keys,
)

_GROUPS_AT_ONCE = tl.constexpr(64)
_WIDEST = tl.constexpr(0x7F7FFFFF)  # the largest finite float32: only a masked token's gap is wider
_LAST = tl.constexpr(2**31 - 1)


@triton.jit
def _gaps(scores, highest):
    return tl.abs(highest - scores).to(tl.int32, bitcast=True)  # abs, since -0.0 - 0.0 has its sign set


@triton.jit
def _scaled(gaps, temperature):
    return -gaps.to(tl.float32, bitcast=True) / temperature


@triton.jit
def _list_groups(listed, group_gaps, reach):
    """List in order the groups that have a token within reach, and return how many there are."""
    within = (group_gaps <= reach).to(tl.int32)
    places = tl.cumsum(within, 0) - 1
    tl.debug_barrier()  # other threads may still be reading the last list
    tl.store(listed + places, tl.arange(0, group_gaps.shape[0]), within != 0)
    tl.debug_barrier()
    return tl.sum(within)


@triton.jit
def _read_groups(scores, listed, start, count, highest):
    """The ids and gaps of the tokens in some of the listed groups."""
    places = start + tl.arange(0, _GROUPS_AT_ONCE)
    ids = tl.load(listed + places, places < count, 0)[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    return ids, _gaps(tl.load(scores + ids, (places < count)[:, None], MASKED), highest)


@triton.jit
def _bisect(low, high, wanted, found, widest_within, least_beyond):
    """Narrow the search, moving either end to a gap that exists, which saves most of the 31 steps."""
    high = tl.where(found >= wanted, widest_within, high)
    low = tl.where(found < wanted, tl.minimum(least_beyond, high), low)
    return tl.where(found == wanted, high, low), high


@triton.jit
def _top_k_reach(scores, listed, group_gaps, highest, reach, top_k):
    # A reach that takes in k groups takes in at least k tokens, and is found without touching memory.
    low = tl.zeros_like(reach)
    while low < reach:
        within = group_gaps <= low + (reach - low) // 2
        found = tl.sum(within.to(tl.int32))
        widest, least = tl.max(tl.where(within, group_gaps, 0)), tl.min(tl.where(within, _LAST, group_gaps))
        low, reach = _bisect(low, reach, top_k, found, widest, least)

    count = _list_groups(listed, group_gaps, reach)
    low = tl.zeros_like(reach)
    while low < reach:
        middle = low + (reach - low) // 2
        founds = tl.zeros((_GROUPS_AT_ONCE, GROUP), tl.int32)
        widests, leasts = founds, founds + _LAST
        for start in range(0, count, _GROUPS_AT_ONCE):
            _, gaps = _read_groups(scores, listed, start, count, highest)
            founds += (gaps <= middle).to(tl.int32)
            widests = tl.maximum(widests, tl.where(gaps <= middle, gaps, 0))
            leasts = tl.minimum(leasts, tl.where(gaps <= middle, _LAST, gaps))
        low, reach = _bisect(low, reach, top_k, tl.sum(founds), tl.max(widests), tl.min(leasts))
    return reach


@triton.jit
def _mass_within(scores, listed, group_gaps, highest, reach, temperature):
    count = _list_groups(listed, group_gaps, reach)
    masses = tl.zeros((_GROUPS_AT_ONCE, GROUP), tl.float32)
    for start in range(0, count, _GROUPS_AT_ONCE):
        _, gaps = _read_groups(scores, listed, start, count, highest)
        masses += tl.where(gaps <= reach, tl.exp(_scaled(gaps, temperature)), 0.0)
    return tl.sum(masses)


@triton.jit
def _draw_within(scores, listed, group_gaps, highest, reach, temperature, settings):
    count = _list_groups(listed, group_gaps, reach)
    first_key, second_key = noise_keys(settings)
    best, token_id = tl.full((), MASKED, tl.float32), tl.zeros_like(count)
    for start in range(0, count, _GROUPS_AT_ONCE):
        ids, gaps = _read_groups(scores, listed, start, count, highest)
        noisy = _scaled(gaps, temperature) + gumbel_noise(ids, first_key, second_key)
        noisy = tl.where(gaps <= reach, noisy, MASKED)
        top = tl.max(noisy)
        if top > best:
            best, token_id = top, tl.min(tl.where(noisy == top, ids, _LAST))
    return token_id


@triton.jit
def apply_filters(token_id, highest, mass, settings, scores, maxima, listed, groups, GROUPS: tl.constexpr):
    """Given the winner and the mass of the whole row, return the winner among the tokens that are kept."""
    temperature, top_k = tl.load(floats(settings) + TEMPERATURE), tl.load(settings + TOP_K)
    top_p, min_p = tl.load(floats(settings) + TOP_P), tl.load(floats(settings) + MIN_P)
    group_ids = tl.arange(0, GROUPS)
    group_gaps = _gaps(tl.load(maxima + group_ids, group_ids < groups, MASKED), highest)

    reach = tl.minimum(tl.abs(tl.log(min_p) * temperature).to(tl.int32, bitcast=True), _WIDEST)
    if top_k > 0:
        reach = _top_k_reach(scores, listed, group_gaps, highest, reach, top_k)
    if (top_p < 1) & (reach < _WIDEST):
        mass = _mass_within(scores, listed, group_gaps, highest, reach, temperature)

    gap = _gaps(tl.load(scores + token_id), highest)
    settled = gap == 0
    while not settled:
        if gap > reach:
            token_id = _draw_within(scores, listed, group_gaps, highest, reach, temperature, settings)
            gap = tl.minimum(_gaps(tl.load(scores + token_id), highest), reach)
        if (top_p < 1) & (gap > 0):
            better = _mass_within(scores, listed, group_gaps, highest, gap - 1, temperature)
            reach = tl.where(better >= top_p * mass, gap - 1, reach)
        settled = gap <= reach
    return token_id
