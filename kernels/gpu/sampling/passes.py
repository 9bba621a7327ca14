"""Sampling, as `splitserve.kernels.sampling` defines it, in two launches.

The first spreads every row over many programs, each of which sums up one slice of the vocabulary. The second
has a program for each row, which merges the summaries. Only a row with a filter looks at its scores again.
Programs share nothing and use no atomics, so a row's result does not depend on the batch.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from splitserve.kernels.gpu.launch import Launch
from splitserve.kernels.gpu.sampling.filters import apply_filters
from splitserve.kernels.gpu.sampling.records import (
    BEST_LOGIT,
    BEST_SCORE,
    GROUPS_IN_SLICE,
    LISTED_IDS,
    LISTED_LOGITS,
    LOGIT_MASS,
    LOGPROB,
    LOGPROBS,
    MASKED,
    MASS,
    NO_TOKEN,
    ROW_MASS,
    SAMPLE_WORDS,
    SCRATCH_WORDS_PER_SLICE,
    SETTINGS_WORDS,
    SLICE,
    SUMMARY_WORDS,
    TEMPERATURE,
    TOKEN_ID,
    TOP_IDS,
    TOP_LOGPROBS,
    WINNER,
    WINNER_NOISE,
    WINNER_SCORE,
    finite,
    floats,
    is_filtered,
    scratch_parts,
)
from splitserve.kernels.gpu.sampling.slices import scan_slices
from splitserve.kernels.sampling import MAX_TOP_LOGPROBS

_MOST_LISTED = tl.constexpr(MAX_TOP_LOGPROBS)
_RANKS = tl.constexpr(triton.next_power_of_2(MAX_TOP_LOGPROBS))


@triton.jit
def _report_logprobs(logit, wanted, summaries, slices, out, SLICES: tl.constexpr):
    """Fill in a SAMPLE's log-probabilities. Whatever is not asked for is zero."""
    ranks = tl.arange(0, _RANKS)
    logprob, top_ids, top_logprobs = 0.0, tl.zeros((_RANKS,), tl.int32), tl.zeros((_RANKS,), tl.float32)
    if wanted >= 0:
        parts = tl.arange(0, SLICES)
        bests = tl.load(floats(summaries) + parts * SUMMARY_WORDS + BEST_LOGIT, parts < slices, MASKED)
        masses = tl.load(floats(summaries) + parts * SUMMARY_WORDS + LOGIT_MASS, parts < slices, 0.0)
        highest = tl.max(bests)
        log_mass = tl.log(tl.sum(masses * tl.exp(bests - highest)))
        logprob = logit - highest - log_mass

        # Slices are in order of id, and so are the ties within each, so the first of equals is the lowest.
        places = tl.arange(0, SLICES * _RANKS)
        words = places // _RANKS * SUMMARY_WORDS + places % _RANKS
        written = (places // _RANKS < slices) & (places % _RANKS < wanted)
        listed = tl.load(floats(summaries) + LISTED_LOGITS + words, written, MASKED)
        top_places = tl.zeros((_RANKS,), tl.int32)
        for rank in range(wanted):
            best, place = tl.max(listed, 0, return_indices=True)
            listed = tl.where(places == place, MASKED, listed)
            top_places = tl.where(ranks == rank, place, top_places)
            top_logprobs = tl.where(ranks == rank, best - highest - log_mass, top_logprobs)
        top_words = top_places // _RANKS * SUMMARY_WORDS + top_places % _RANKS
        top_ids = tl.load(summaries + LISTED_IDS + top_words, ranks < wanted, 0)
    tl.store(floats(out) + LOGPROB, logprob)
    tl.store(out + TOP_IDS + ranks, top_ids, ranks < _MOST_LISTED)
    tl.store(floats(out) + TOP_LOGPROBS + ranks, top_logprobs, ranks < _MOST_LISTED)


@triton.jit(do_not_specialize=["slices"], do_not_specialize_on_alignment=["settings", "samples"])
def _merge_slices(
    logits, settings, samples, scratch, logits_stride, scratch_stride, slices, SLICES: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    settings += row * SETTINGS_WORDS
    scores, maxima, listed, summaries = scratch_parts(scratch + row * scratch_stride, slices)
    real = tl.arange(0, SLICES) < slices
    fields = floats(summaries) + tl.arange(0, SLICES) * SUMMARY_WORDS
    bests = tl.load(fields + BEST_SCORE, real, MASKED)
    highest, part = tl.max(bests, 0, return_indices=True)

    temperature = tl.load(floats(settings) + TEMPERATURE)
    drawn = (temperature > 0) & (highest > MASKED)
    if drawn:
        scaled = (tl.load(fields + WINNER_SCORE, real, MASKED) - highest) / temperature
        part = tl.argmax(scaled + tl.load(fields + WINNER_NOISE, real, 0.0), 0)
    token_id = tl.load(summaries + part * SUMMARY_WORDS + WINNER)
    if highest == MASKED:
        token_id = tl.min(tl.load(summaries + tl.arange(0, SLICES) * SUMMARY_WORDS + WINNER, real, NO_TOKEN))
        token_id = tl.where(token_id == NO_TOKEN, 0, token_id)
    if drawn & is_filtered(settings):
        mass = tl.sum(tl.load(fields + MASS, real, 0.0) * tl.exp((bests - highest) / temperature))
        # Fused multiply-adds may round this sum differently in each thread. It steers a loop with barriers,
        # which all must leave together, so they all take one thread's copy.
        tl.store(floats(summaries) + ROW_MASS, mass)
        tl.debug_barrier()
        mass = tl.load(floats(summaries) + ROW_MASS)
        groups = slices * GROUPS_IN_SLICE
        token_id = apply_filters(
            token_id, highest, mass, settings, scores, maxima, listed, groups, SLICES * GROUPS_IN_SLICE
        )

    out = samples + row * SAMPLE_WORDS
    tl.store(out + TOKEN_ID, token_id)
    logit = finite(tl.load(logits + row * logits_stride + token_id))
    _report_logprobs(logit, tl.load(settings + LOGPROBS), summaries, slices, out, SLICES)


def scratch(most_rows: int, vocabulary: int, device: torch.device | str) -> Tensor:
    """Working memory for `sample`. It carries nothing from one call to the next."""
    words = triton.cdiv(vocabulary, SLICE.value) * SCRATCH_WORDS_PER_SLICE
    return torch.empty(most_rows, words, dtype=torch.int32, device=device)


def sample(
    logits: Tensor,
    settings: Tensor,
    edits: Tensor,
    samples: Tensor,
    scratch: Tensor,
    count: int,
    masks: Tensor | None = None,
) -> list[Launch]:
    """Write a SAMPLE for each of the first `count` rows of `logits`, which has a column for each token.

    `settings`, `edits` and `samples` are contiguous int32 [record, word]. Run the launches in order.
    `masks` is int32: for each row, where in `masks` its words begin, or 0 if it has none; then the words.
    """
    vocabulary = logits.shape[1]
    slices = triton.cdiv(vocabulary, SLICE.value)
    if count > scratch.shape[0] or slices * SCRATCH_WORDS_PER_SLICE > scratch.shape[1]:
        raise ValueError(f"the scratch is too small for {count} rows of {vocabulary} logits")
    shared = {
        "logits": logits,
        "settings": settings,
        "scratch": scratch,
        "logits_stride": logits.stride(0),
        "scratch_stride": scratch.stride(0),
    }
    scan = shared | {"edits": edits, "vocabulary": vocabulary}
    # Steps with and without masks launch the same binary, so the first mask compiles nothing.
    scan |= {"masks": settings if masks is None else masks, "has_masks": int(masks is not None)}
    merge = shared | {"samples": samples, "slices": slices, "SLICES": triton.next_power_of_2(slices)}
    return [
        Launch(scan_slices, (count, slices), scan, num_warps=8, num_stages=1),
        Launch(_merge_slices, (count,), merge, num_warps=16, num_stages=1),
    ]
