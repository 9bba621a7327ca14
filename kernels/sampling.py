"""The definition of sampling that every back end follows.

1. Logits are made finite: clamped to +-LOGIT_LIMIT, with NaN at the bottom. Log-probabilities use these.
2. Each edit applies the repetition penalty if it says so, clamps again, and adds its offset. A row has edits
   that it shares with others, and edits of its own, which take the place of those for the same token.
   Then every token that the row's mask forbids scores -inf.
3. At temperature 0 the best score wins. Otherwise scores are divided by the temperature, and filtered by
   min-p, then top-k, then top-p over what is left. Tokens that tie with the last one kept are kept too.
4. The best score plus Gumbel noise wins. Every tie goes to the lowest id. If every score is -inf, the lowest
   id that the mask allows wins, so a mask overrules the edits. One that allows nothing gives id 0.

The noise needs no state. In unsigned 32-bit arithmetic, with `mix` as below:

    key(salt) = mix(mix(mix(mix(salt + seed_low) + seed_high) + choice) + position)
    bits      = mix(mix(token_id + key(SALTS[0])) ^ key(SALTS[1]))
    noise     = -log(-log(((bits >> 9) + 0.5) / 2**23))
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

LOGIT_LIMIT = 1e30
"""Far beyond any real logit, yet small enough that the difference of two stays finite."""

MAX_TOP_LOGPROBS = 20
SALTS = (0x9E3779B9, 0x7F4A7C15)

SETTINGS = np.dtype(
    [
        ("temperature", "f4"),
        ("top_k", "i4"),  # 0 keeps every token
        ("top_p", "f4"),
        ("min_p", "f4"),
        ("repetition_penalty", "f4"),
        ("seed_low", "u4"),
        ("seed_high", "u4"),
        ("choice", "u4"),
        ("position", "u4"),
        ("logprobs", "i4"),  # how many of the likeliest tokens to list; -1 for no log-probabilities at all
        ("first_edit", "i4"),
        ("num_edits", "i4"),
        ("first_shared_edit", "i4"),
        ("num_shared_edits", "i4"),
    ]
)

EDIT = np.dtype([("token_id", "i4"), ("repeated", "i4"), ("offset", "f4")])
"""A change to one logit. An offset of -inf masks the token. A run of edits has a token at most once."""

SAMPLE = np.dtype(
    [
        ("token_id", "i4"),
        ("logprob", "f4"),
        ("top_ids", "i4", MAX_TOP_LOGPROBS),
        ("top_logprobs", "f4", MAX_TOP_LOGPROBS),
    ]
)

Samples = NDArray[np.void]
"""One SAMPLE a row."""


class Masks(NamedTuple):
    rows: NDArray[np.int32]
    """The rows of the batch that have a mask, ascending."""
    bits: NDArray[np.int32]
    """[len(rows), words], C-contiguous. Token t is allowed if bit t % 32 of word t // 32 is set."""

    def words(self, vocabulary: int) -> int:
        """How many words of each mask matter. Kernels read them unchecked, so a misfit is refused here."""
        words, bits = -(-vocabulary // 32), self.bits
        if bits.dtype != np.int32 or not bits.flags.c_contiguous:
            raise ValueError("masks must be contiguous int32")
        if bits.ndim != 2 or len(bits) != len(self.rows) or bits.shape[1] < words:
            raise ValueError(f"masks of shape {bits.shape} do not cover {len(self.rows)} by {words} words")
        return words


class SamplingBatch(NamedTuple):
    settings: NDArray[np.void]
    """One SETTINGS a row. No row lists more tokens than there are logits."""
    edits: NDArray[np.void]
    """The runs of EDITs that the settings point to."""
    masks: Masks | None = None


def mix(words: Any) -> Any:
    """MurmurHash3's finalizer, on any vector of unsigned 32-bit words."""
    words = (words ^ (words >> 16)) * 0x85EBCA6B
    words = (words ^ (words >> 13)) * 0xC2B2AE35
    return words ^ (words >> 16)
