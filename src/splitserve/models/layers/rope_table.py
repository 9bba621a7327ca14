"""The table of rotations for rotary position embedding, with the common ways of stretching it."""

import math

import numpy as np
from numpy.typing import NDArray

from splitserve.models.layers.rope import RopeConfig

Floats = NDArray[np.float32]


def rotation_table(rope: RopeConfig, head_dim: int, positions: int) -> Floats:
    """[position, rotary dim]: the cosine of each frequency's angle, then the sines.

    Frequencies and angles are rounded to float32, as they were in training. Powers, cosines and sines are
    taken in float64 and then rounded, because their float32 versions differ between processors.
    """
    dims = rope.rotary_dim(head_dim)
    exponents = np.arange(0, dims, 2, dtype=np.float32) / dims
    powers = (rope.rope_theta ** exponents.astype(np.float64)).astype(np.float32)
    if rope.rope_type == "longrope":
        powers *= np.array(
            rope.long_factor if rope.factors_in_use == "long" else rope.short_factor, np.float32
        )
    frequencies: Floats = np.reciprocal(powers)
    stretched = _stretched_share(rope, frequencies)
    frequencies = (stretched * frequencies / rope.factor + (1 - stretched) * frequencies).astype(np.float32)
    angles = np.outer(np.arange(positions, dtype=np.float32), frequencies).astype(np.float64)
    return np.array(np.hstack([np.cos(angles), np.sin(angles)]) * _magnitude(rope), np.float32)


def _stretched_share(rope: RopeConfig, frequencies: Floats) -> Floats:
    """For each frequency: 1 to slow it by the full factor, 0 to leave it, or a blend."""
    trained_length = rope.original_max_position_embeddings or 0
    if rope.rope_type == "llama3":
        turns = trained_length * frequencies / (2 * math.pi)
        share = (rope.high_freq_factor - turns) / (rope.high_freq_factor - rope.low_freq_factor)
    elif rope.rope_type == "yarn":
        pairs = len(frequencies)
        # The indexes of the frequencies that turn beta_fast and beta_slow times over the trained length.
        first, last = (
            pairs * math.log(trained_length / (2 * math.pi * beta), rope.rope_theta)
            for beta in (rope.beta_fast, rope.beta_slow)
        )
        if rope.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * pairs - 1)
        share = (np.arange(pairs, dtype=np.float32) - first) / (last - first or 1e-3)
    else:
        # Dynamic scaling starts beyond max_position_embeddings, where it is refused.
        share = np.full_like(frequencies, rope.rope_type == "linear")
    return np.clip(share, 0, 1).astype(np.float32)


def _magnitude(rope: RopeConfig) -> float:
    """YaRN and LongRoPE sharpen attention for the longer context: they lengthen queries and keys."""
    if rope.rope_type not in ("yarn", "longrope"):
        return 1.0
    if rope.attention_factor is not None:
        return rope.attention_factor
    if rope.rope_type == "longrope":
        return math.sqrt(1 + math.log(max(rope.factor, 1), rope.original_max_position_embeddings or 0))
    growth = 0.1 * math.log(max(rope.factor, 1))
    if rope.mscale and rope.mscale_all_dim:
        return (1 + growth * rope.mscale) / (1 + growth * rope.mscale_all_dim)
    return 1 + growth
