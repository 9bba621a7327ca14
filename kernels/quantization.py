"""Weight-only int8, the same for every back end.

Each output's weights are cut into groups of `GROUP` inputs, and the last group may be short. A group is
stored as one scale and an integer from -127 to 127 for each weight.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

GROUP = 64
SCHEME = f"int8 v1, groups of {GROUP}"
"""Differs between any two releases that could quantise differently."""

_LARGEST = 127
_WEIGHTS_AT_ONCE = 1 << 18  # keeps the float32 temporaries in the processor's cache


class Quantized(NamedTuple):
    values: Tensor
    """int8 [outputs, inputs]"""
    scales: Tensor
    """bfloat16 [outputs, groups]. It has float32's range, so no group is too small or too large."""

    def dequantize(self) -> Tensor:
        """The float32 weights that this stands for. The products are exact."""
        return self.values * self.scales.float().repeat_interleave(GROUP, dim=1)[:, : self.values.shape[1]]


def quantize(weight: Tensor) -> Quantized:
    """Round a [outputs, inputs] matrix. Every operation is correctly rounded, so all machines agree."""
    parts = [_quantize_rows(rows) for rows in weight.split(max(1, _WEIGHTS_AT_ONCE // weight.shape[1]))]
    return Quantized(torch.cat([part.values for part in parts]), torch.cat([part.scales for part in parts]))


def _quantize_rows(weight: Tensor) -> Quantized:
    inputs = weight.shape[1]
    groups = torch.unflatten(functional.pad(weight.float(), (0, -inputs % GROUP)), 1, (-1, GROUP))
    # Weights are divided by the scale as it is stored, so that rounding the scale adds no error.
    scales = (groups.abs().amax(-1) / _LARGEST).bfloat16()
    values = (groups / scales.float()[..., None]).nan_to_num_(0.0).round_().clamp_(-_LARGEST, _LARGEST)
    return Quantized(values.flatten(1)[:, :inputs].to(torch.int8), scales)
