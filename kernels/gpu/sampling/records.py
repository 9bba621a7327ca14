"""What the sampling kernels share: where the words of each record lie, the scratch row, and the noise.

A scratch row has four parts, each with room for every slice of the vocabulary: the edited scores, the best
score of each group of tokens, a list of groups, and each slice's summary.
"""

from typing import Any

import numpy as np
import triton
import triton.language as tl

from splitserve.kernels import sampling

SLICE = tl.constexpr(4096)
"""The tokens that one program scans. It is fixed, so that sums are taken in one order in any batch."""
GROUP = tl.constexpr(64)
GROUPS_IN_SLICE = tl.constexpr(SLICE.value // GROUP.value)

_SUMMARY = np.dtype(
    [
        ("best_score", "f4"),
        ("mass", "f4"),  # of exp((score - best_score) / temperature)
        ("winner", "i4"),  # the token that would be drawn if there were no other slice, and no filter
        ("winner_score", "f4"),
        ("winner_noise", "f4"),
        ("best_logit", "f4"),
        ("logit_mass", "f4"),  # of exp(logit - best_logit)
        ("listed_ids", "i4", sampling.MAX_TOP_LOGPROBS),
        ("listed_logits", "f4", sampling.MAX_TOP_LOGPROBS),
        ("row_mass", "f4"),  # the first slice's holds that of them all, once they are merged
    ]
)
"""A multiple of 16 words, from which Triton learns that scratch rows are aligned."""


def _words(record: np.dtype[np.void], *names: str) -> list[Any]:
    assert record.fields is not None
    return [tl.constexpr(record.fields[name][1] // 4) for name in names]


SETTINGS_WORDS, EDIT_WORDS, SAMPLE_WORDS, SUMMARY_WORDS = (
    tl.constexpr(record.itemsize // 4)
    for record in (sampling.SETTINGS, sampling.EDIT, sampling.SAMPLE, _SUMMARY)
)
SCRATCH_WORDS_PER_SLICE = SLICE.value + 2 * GROUPS_IN_SLICE.value + SUMMARY_WORDS.value

TEMPERATURE, TOP_K, TOP_P, MIN_P = _words(sampling.SETTINGS, "temperature", "top_k", "top_p", "min_p")
PENALTY, FIRST_EDIT, NUM_EDITS = _words(sampling.SETTINGS, "repetition_penalty", "first_edit", "num_edits")
FIRST_SHARED_EDIT, NUM_SHARED_EDITS = _words(sampling.SETTINGS, "first_shared_edit", "num_shared_edits")
SEED_LOW, SEED_HIGH, CHOICE = _words(sampling.SETTINGS, "seed_low", "seed_high", "choice")
POSITION, LOGPROBS = _words(sampling.SETTINGS, "position", "logprobs")
EDITED_ID, REPEATED, OFFSET = _words(sampling.EDIT, "token_id", "repeated", "offset")
TOKEN_ID, LOGPROB = _words(sampling.SAMPLE, "token_id", "logprob")
TOP_IDS, TOP_LOGPROBS = _words(sampling.SAMPLE, "top_ids", "top_logprobs")
BEST_SCORE, MASS, BEST_LOGIT, LOGIT_MASS = _words(_SUMMARY, "best_score", "mass", "best_logit", "logit_mass")
WINNER, WINNER_SCORE, WINNER_NOISE = _words(_SUMMARY, "winner", "winner_score", "winner_noise")
LISTED_IDS, LISTED_LOGITS, ROW_MASS = _words(_SUMMARY, "listed_ids", "listed_logits", "row_mass")

MASKED = tl.constexpr(float("-inf"))
NO_TOKEN = tl.constexpr(2**31 - 1)
_LIMIT = tl.constexpr(sampling.LOGIT_LIMIT)
_FIRST_SALT, _SECOND_SALT = (tl.constexpr(salt) for salt in sampling.SALTS)


@triton.jit
def floats(words):
    """The same addresses, as those of float32."""
    return words.to(tl.pointer_type(tl.float32))


@triton.jit
def scratch_parts(row, slices):
    maxima = row + slices * SLICE
    listed = maxima + slices * GROUPS_IN_SLICE
    return floats(row), floats(maxima), listed, listed + slices * GROUPS_IN_SLICE


@triton.jit
def finite(logits):
    logits = logits.to(tl.float32)
    return tl.where(logits > -_LIMIT, tl.minimum(logits, _LIMIT), -_LIMIT)  # NaN fails the comparison


@triton.jit
def is_filtered(settings):
    top_p, min_p = tl.load(floats(settings) + TOP_P), tl.load(floats(settings) + MIN_P)
    return (tl.load(settings + TOP_K) > 0) | (top_p < 1) | (min_p > 0)


@triton.jit
def _mix(words):
    words = (words ^ (words >> 16)) * 0x85EBCA6B
    words = (words ^ (words >> 13)) * 0xC2B2AE35
    return words ^ (words >> 16)


@triton.jit
def _key(settings, SALT: tl.constexpr):
    key = _mix(tl.load(settings + SEED_LOW).to(tl.uint32) + SALT)
    key = _mix(key + tl.load(settings + SEED_HIGH).to(tl.uint32))
    key = _mix(key + tl.load(settings + CHOICE).to(tl.uint32))
    return _mix(key + tl.load(settings + POSITION).to(tl.uint32))


@triton.jit
def noise_keys(settings):
    return _key(settings, _FIRST_SALT), _key(settings, _SECOND_SALT)


@triton.jit
def gumbel_noise(token_ids, first_key, second_key):
    bits = _mix(_mix(token_ids.to(tl.uint32) + first_key) ^ second_key)
    return -tl.log(-tl.log(((bits >> 9).to(tl.float32) + 0.5) * 2.0**-23))
