"""Sampling's first kernel: a program for each slice of each row, which reads the logits and sums them up."""

import triton
import triton.language as tl

from splitserve.kernels.gpu.sampling.records import (
    BEST_LOGIT,
    BEST_SCORE,
    EDIT_WORDS,
    EDITED_ID,
    FIRST_EDIT,
    FIRST_SHARED_EDIT,
    GROUP,
    GROUPS_IN_SLICE,
    LISTED_IDS,
    LISTED_LOGITS,
    LOGIT_MASS,
    LOGPROBS,
    MASKED,
    MASS,
    NO_TOKEN,
    NUM_EDITS,
    NUM_SHARED_EDITS,
    OFFSET,
    PENALTY,
    REPEATED,
    SETTINGS_WORDS,
    SLICE,
    SUMMARY_WORDS,
    TEMPERATURE,
    WINNER,
    WINNER_NOISE,
    WINNER_SCORE,
    finite,
    floats,
    gumbel_noise,
    is_filtered,
    noise_keys,
    scratch_parts,
)

_EDITS_AT_ONCE = tl.constexpr(1024)


@triton.jit
def _summarize_logits(values, first_id, wanted, summary):
    best = tl.max(values)
    tl.store(floats(summary) + BEST_LOGIT, best)
    tl.store(floats(summary) + LOGIT_MASS, tl.sum(tl.exp(values - best)))
    for rank in range(wanted):
        logit, index = tl.max(values, 0, return_indices=True)
        tl.store(summary + LISTED_IDS + rank, first_id + index)
        tl.store(floats(summary) + LISTED_LOGITS + rank, logit)
        values = tl.where(tl.arange(0, SLICE) == index, MASKED, values)


@triton.jit
def _apply_edits(logits, scores, first_id, end_id, penalty, edits, first, count):
    """Overwrite the scores of those edited tokens that are in this slice."""
    edits += first.to(tl.int64) * EDIT_WORDS
    for start in range(0, count, _EDITS_AT_ONCE):
        index = start + tl.arange(0, _EDITS_AT_ONCE)
        words = index * EDIT_WORDS
        ids = tl.load(edits + EDITED_ID + words, index < count, -1)
        here = (ids >= first_id) & (ids < end_id)
        old = finite(tl.load(logits + ids, here, 0.0))
        # Triton's plain division is approximate, which would make and break ties.
        penalised = tl.where(old > 0, tl.div_rn(old, penalty), old * penalty)
        new = finite(tl.where(tl.load(edits + REPEATED + words, here, 0) != 0, penalised, old))
        tl.store(scores + ids, new + tl.load(floats(edits) + OFFSET + words, here, 0.0), here)


@triton.jit(do_not_specialize=["has_masks"], do_not_specialize_on_alignment=["settings", "edits", "masks"])
def scan_slices(
    logits, settings, edits, masks, scratch, logits_stride, scratch_stride, vocabulary, has_masks
):
    row, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    logits += row * logits_stride
    settings += row * SETTINGS_WORDS
    scores, maxima, _, summaries = scratch_parts(scratch + row * scratch_stride, tl.num_programs(1))
    summary = summaries + part * SUMMARY_WORDS
    first_id = part * SLICE
    ids = first_id + tl.arange(0, SLICE)
    values = tl.where(ids < vocabulary, finite(tl.load(logits + ids, ids < vocabulary, 0.0)), MASKED)

    wanted = tl.load(settings + LOGPROBS)
    if wanted >= 0:
        _summarize_logits(values, first_id, wanted, summary)

    temperature = tl.load(floats(settings) + TEMPERATURE)
    mask_start = tl.load(masks + row, has_masks != 0, 0)
    num_own, num_shared = tl.load(settings + NUM_EDITS), tl.load(settings + NUM_SHARED_EDITS)
    edited, filtered = num_own + num_shared > 0, (temperature > 0) & is_filtered(settings)
    if edited:
        tl.store(scores + ids, values)
        # A score is written, edited and read back by different threads.
        tl.debug_barrier()
        end_id, penalty = tl.minimum(first_id + SLICE, vocabulary), tl.load(floats(settings) + PENALTY)
        first_own, first_shared = tl.load(settings + FIRST_EDIT), tl.load(settings + FIRST_SHARED_EDIT)
        _apply_edits(logits, scores, first_id, end_id, penalty, edits, first_shared, num_shared)
        tl.debug_barrier()
        _apply_edits(logits, scores, first_id, end_id, penalty, edits, first_own, num_own)
        tl.debug_barrier()
        values = tl.load(scores + ids)
    first_allowed = first_id
    if mask_start > 0:
        words = tl.load(masks + mask_start + ids // 32, ids < vocabulary, 0)
        allowed = (words >> (ids % 32)) & 1 != 0
        values = tl.where(allowed, values, MASKED)
        first_allowed = tl.min(tl.where(allowed, ids, NO_TOKEN))
    if filtered:
        tl.debug_barrier()  # other threads may still be reading the edited scores
        tl.store(scores + ids, values)
        groups = part * GROUPS_IN_SLICE + tl.arange(0, GROUPS_IN_SLICE)
        tl.store(maxima + groups, tl.max(tl.reshape(values, (GROUPS_IN_SLICE, GROUP)), 1))

    best, index = tl.max(values, 0, return_indices=True)
    score, noise, mass = best, 0.0, 0.0
    if (temperature > 0) & (best > MASKED):
        first_key, second_key = noise_keys(settings)
        scaled = (values - best) / temperature
        index = tl.argmax(scaled + gumbel_noise(ids, first_key, second_key), 0)
        score = tl.max(tl.where(ids == first_id + index, values, MASKED))
        noise = gumbel_noise(first_id + index, first_key, second_key)
        if filtered:
            mass = tl.sum(tl.exp(scaled))
    tl.store(floats(summary) + BEST_SCORE, best)
    tl.store(floats(summary) + MASS, mass)
    tl.store(summary + WINNER, tl.where(best > MASKED, first_id + index, first_allowed))
    tl.store(floats(summary) + WINNER_SCORE, score)
    tl.store(floats(summary) + WINNER_NOISE, noise)
