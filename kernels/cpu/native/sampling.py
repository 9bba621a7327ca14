"""Sampling, as `splitserve.kernels.sampling` defines it. A task is one row.

Candidates are three arrays, in order of id and padded to whole vectors: each one's gap below the best score,
its id and a weight. Every filter comes down to a *reach*, the widest gap allowed, found by bisection.
"""

from typing import Any

import numpy as np

from splitserve.kernels import sampling
from splitserve.kernels.cpu import records
from splitserve.kernels.cpu.native.elementary import LN_2, LOG2_E, exp2, log
from splitserve.kernels.cpu.native.language import (
    Record,
    floats_at,
    helper,
    ints_at,
    kernel,
    longs_at,
    record_reader,
)
from splitserve.kernels.cpu.native.vectors import (
    Vector,
    bits_of,
    first_lanes,
    flag_bits,
    flags_of,
    from_bits,
    lane,
    lane_max,
    lane_numbers,
    lane_sum,
    load,
    load_first,
    lowest_bit,
    maximum,
    minimum,
    splat,
    splat_word,
    store,
    to_floats,
    where,
)
from splitserve.kernels.cpu.records import LANES
from splitserve.kernels.sampling import LOGIT_LIMIT, SALTS

Float = Any

_settings_at, _edit_at = record_reader(sampling.SETTINGS), record_reader(sampling.EDIT)
_sample_at = record_reader(sampling.SAMPLE)
_mix = helper(sampling.mix)

_WIDEST_GAP = np.float32(3 * LOGIT_LIMIT)  # wider than any but a masked token's
_LEAST_NOISE, _MOST_NOISE = np.float32(-3), np.float32(17)  # just beyond what 23 random bits can give
_ROUNDING_MARGIN = 0.01


@helper
def _finite(x: Vector) -> Vector:
    return minimum(maximum(x, splat(-LOGIT_LIMIT)), splat(LOGIT_LIMIT))


@helper
def _highest(scores: int, count: int) -> Float:
    highest = splat(-np.inf)
    for i in range(0, count, LANES):
        highest = maximum(load(scores + 4 * i), highest)
    return lane_max(highest)


@helper
def _list_likeliest(scores: int, count: int, wanted: int, out: Record) -> None:
    """Insert into a short sorted list. Nearly every vector is passed over with one comparison."""
    for rank in range(wanted):
        out.top_logprobs[rank] = -np.inf
    for i in range(0, count, LANES):
        if flag_bits(load(scores + 4 * i) > out.top_logprobs[wanted - 1]):
            for token_id in range(i, i + LANES):
                score, rank = floats_at(scores)[token_id], wanted - 1
                if score > out.top_logprobs[rank]:
                    while rank > 0 and score > out.top_logprobs[rank - 1]:
                        out.top_ids[rank], out.top_logprobs[rank] = (
                            out.top_ids[rank - 1],
                            out.top_logprobs[rank - 1],
                        )
                        rank -= 1
                    out.top_ids[rank], out.top_logprobs[rank] = token_id, score


@helper
def _log_total(scores: int, count: int, highest: Float) -> Float:
    totals = splat(0.0)
    for i in range(0, count, LANES):
        totals = totals + exp2((load(scores + 4 * i) - highest) * LOG2_E)
    return lane(log(splat(lane_sum(totals))), 0)


@helper
def _apply_edits(logits: int, scores: int, edits: int, first: int, count: int, settings: Record) -> None:
    for index in range(first, first + count):
        edit = _edit_at(edits, index)
        score = lane(_finite(splat(floats_at(logits)[edit.token_id])), 0)
        if edit.repeated:
            score = score / settings.repetition_penalty if score > 0 else score * settings.repetition_penalty
        floats_at(scores)[edit.token_id] = lane(_finite(splat(score)), 0) + edit.offset


@helper
def _apply_mask(scores: int, count: int, mask: int) -> Float:
    """Return the highest score that is left."""
    highest = splat(-np.inf)
    for i in range(0, count, LANES):
        allowed = flags_of(ints_at(mask)[i >> 5] >> (i & 31))
        left = where(allowed, load(scores + 4 * i), splat(-np.inf))
        store(scores + 4 * i, left)
        highest = maximum(left, highest)
    return lane_max(highest)


@helper
def _first_allowed(count: int, mask: int) -> Any:
    for i in range(0, count, 32):
        word = ints_at(mask)[i >> 5]
        if word and i + lowest_bit(word) < count:
            return i + lowest_bit(word)
    return 0


@helper
def _first_at(scores: int, count: int, highest: Float) -> Any:
    for i in range(0, count, LANES):
        found = flag_bits(load(scores + 4 * i) >= highest)
        if found:
            return i + lowest_bit(found)
    return 0


@helper
def _weight_within(gaps: int, weights: int, count: int, reach: Float) -> Float:
    totals = splat(0.0)
    for i in range(0, count, LANES):
        totals = totals + where(load(gaps + 4 * i) <= reach, load(weights + 4 * i), splat(0.0))
    return lane_sum(totals)


@helper
def _narrow(gaps: int, ids: int, weights: int, count: int, reach: Float, wanted: Float) -> tuple[int, Float]:
    """Find the least reach that takes in `wanted` weight. Return it after the new number of candidates."""
    # A rough reach first, so that the many passes of the bisection see only a short list.
    rough = np.float32(1)
    while rough < reach and _weight_within(gaps, weights, count, rough) < wanted:
        rough = rough + rough
    reach = min(reach, rough)
    kept = 0
    for i in range(0, count, LANES):
        found = flag_bits(load(gaps + 4 * i) <= reach)
        while found:
            source = i + lowest_bit(found)
            floats_at(gaps)[kept] = floats_at(gaps)[source]
            floats_at(weights)[kept] = floats_at(weights)[source]
            ints_at(ids)[kept] = ints_at(ids)[source]
            kept, found = kept + 1, found & (found - 1)
    store(gaps + 4 * kept, splat(np.inf))

    # Non-negative floats are in the same order as their bits.
    low, high = 0, np.int64(np.float32(reach).view(np.int32))
    while low < high:
        middle = (low + high) // 2
        if _weight_within(gaps, weights, kept, np.int32(middle).view(np.float32)) < wanted:
            low = middle + 1  # type: ignore[assignment]
        else:
            high = middle
    return kept, np.int32(high).view(np.float32)


@helper
def _noise_key(salt: int, settings: Record) -> Vector:
    key = _mix(splat_word(salt) + settings.seed_low)
    return _mix(_mix(_mix(key + settings.seed_high) + settings.choice) + settings.position)


@helper
def _noise_bound(uniform: Vector) -> Vector:
    """More than the noise, with no logarithm.

    -log(-log(u)) is at most -log(1 - u), and a float's bits, read as a number, never exceed its log2.
    """
    log2_at_least = to_floats(bits_of(splat(1.0) - uniform)) * 2.0**-23 - 127.0
    return log2_at_least * -LN_2 + _ROUNDING_MARGIN


@helper
def _gumbel_max(gaps: int, ids: int, count: int, reach: Float, settings: Record) -> Any:
    first_key, second_key = _noise_key(SALTS[0], settings), _noise_key(SALTS[1], settings)
    best, best_index = _LEAST_NOISE, 0  # the candidate with no gap is sure to beat this
    for i in range(0, count, LANES):
        gap = load(gaps + 4 * i)
        # Noise is bounded, so a candidate that is too far behind cannot win and needs none.
        contending = gap <= min(reach, (_MOST_NOISE - best) * settings.temperature)
        if flag_bits(contending):
            bits = _mix(_mix(bits_of(load(ids + 4 * i)) + first_key) ^ second_key)
            uniform = (to_floats(bits >> 9) + 0.5) * 2.0**-23
            if not flag_bits(gap <= (_noise_bound(uniform) - best) * settings.temperature):
                continue
            noisy = (gap / settings.temperature + log(log(uniform) * -1.0)) * -1.0
            noisy = where(contending, noisy, splat(-np.inf))
            if flag_bits(noisy > best):
                best = lane_max(noisy)
                best_index = i + lowest_bit(flag_bits(noisy >= best))
    return ints_at(ids)[best_index]


@helper
def _draw(scores: int, count: int, highest: Float, settings: Record) -> Any:
    gaps, array_bytes = scores, 4 * (count + 2 * LANES)
    ids, weights = gaps + array_bytes, gaps + 2 * array_bytes
    for i in range(0, count, LANES):
        store(gaps + 4 * i, splat(highest) - load(scores + 4 * i))
        store(ids + 4 * i, from_bits(lane_numbers() + i))
    reach = _WIDEST_GAP
    if settings.min_p > 1e-37:
        reach = min(reach, abs(lane(log(splat(settings.min_p)), 0)) * settings.temperature)
    if settings.top_k > 0:
        for i in range(0, count, LANES):
            store(weights + 4 * i, splat(1.0))
        count, reach = _narrow(gaps, ids, weights, count, reach, np.float32(settings.top_k))
    if settings.top_p < 1:
        scale = np.float32(-LOG2_E) / settings.temperature
        for i in range(0, count, LANES):
            store(weights + 4 * i, exp2(load(gaps + 4 * i) * scale))
        wanted = settings.top_p * _weight_within(gaps, weights, count, reach)
        count, reach = _narrow(gaps, ids, weights, count, reach, wanted)
    return _gumbel_max(gaps, ids, count, reach, settings)


def sample() -> Any:
    def task(op: Record, row: int, _end_row: int, _column: int, scores: int) -> None:
        settings, out = _settings_at(op.settings, row), _sample_at(op.samples, row)
        logits, count = op.logits + row * op.logits_stride, op.vocabulary
        for i in range(0, count, LANES):
            finite = _finite(load_first(logits + 4 * i, count - i))
            store(scores + 4 * i, where(first_lanes(count - i), finite, splat(-np.inf)))
        mask = longs_at(op.masks)[row] if op.masks else 0
        changed = mask != 0 or settings.num_edits != 0 or settings.num_shared_edits != 0
        highest_logit = _highest(scores, count) if settings.logprobs >= 0 or not changed else np.float32(0)
        highest = highest_logit
        log_total = _log_total(scores, count, highest) if settings.logprobs >= 0 else np.float32(0)
        if settings.logprobs > 0:
            _list_likeliest(scores, count, settings.logprobs, out)
        if changed:
            first_shared, num_shared = settings.first_shared_edit, settings.num_shared_edits
            _apply_edits(logits, scores, op.edits, first_shared, num_shared, settings)
            _apply_edits(logits, scores, op.edits, settings.first_edit, settings.num_edits, settings)
            highest = _apply_mask(scores, count, mask) if mask else _highest(scores, count)

        if mask and highest == -np.inf:
            out.token_id = _first_allowed(count, mask)
        elif settings.temperature == 0 or highest == -np.inf:
            out.token_id = _first_at(scores, count, highest)
        else:
            out.token_id = _draw(scores, count, highest, settings)

        if settings.logprobs >= 0:
            out.logprob = lane(_finite(splat(floats_at(logits)[out.token_id])), 0) - highest_logit - log_total
            for rank in range(settings.logprobs):
                out.top_logprobs[rank] = out.top_logprobs[rank] - highest_logit - log_total

    return kernel(records.SAMPLING, task)
