"""Lays matrices out in the order that the product reads them.

A matrix is a run of panels, and a panel is two strips of `Tiling.strip` outputs, each stored [input, output].
In a gated matrix, a panel's first strip is of the gate and its second is the matching strip of the up matrix.
Outputs are padded with zeros to a whole panel. In bfloat16, the two halves of a strip's outputs are
interleaved, so that a shift widens one half and a mask the other. In int8, a strip is a run of groups, each
its outputs' bfloat16 scales and then [input, output]; inputs are padded with zeros to a whole group.
"""

import hashlib
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from splitserve.kernels.cpu.target import Tiling
from splitserve.kernels.interface import Matrix
from splitserve.kernels.quantization import GROUP, Quantized


def layout_name(tiling: Tiling) -> str:
    return f"{hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:16]} {tiling.lanes} {tiling.strip}"


def pack(weight: Tensor | Quantized, bias: Tensor | None, gated: bool, tiling: Tiling) -> Matrix:
    if isinstance(weight, Quantized):
        (rows, inputs), data = weight.values.shape, _pack_groups(weight, gated, tiling.strip)
    else:
        (rows, inputs), data = weight.shape, _pack_floats(weight, gated, tiling)
    if bias is not None:
        bias = _in_strips(bias.float()[:, None], gated, tiling.strip).flatten().clone()
    return Matrix(data, bias, rows // 2 if gated else rows, inputs, gated)


def _pack_floats(weight: Tensor, gated: bool, tiling: Tiling) -> Tensor:
    strips = _in_strips(weight, gated, tiling.strip)  # [panel, strip, output, input]
    if weight.dtype == torch.bfloat16:
        ordered = torch.unflatten(strips, 2, (2, tiling.lanes)).permute(0, 1, 4, 3, 2)
    else:
        ordered = strips.permute(0, 1, 3, 2)
    return ordered.clone(memory_format=torch.contiguous_format)


def _pack_groups(weight: Quantized, gated: bool, strip: int) -> Tensor:
    padded = functional.pad(weight.values, (0, -weight.values.shape[1] % GROUP))
    values = _in_strips(padded, gated, strip).transpose(2, 3)  # [panel, strip, input, output]
    scales = _in_strips(weight.scales, gated, strip).transpose(2, 3)  # [panel, strip, group, output]
    scale_bytes = scales.clone(memory_format=torch.contiguous_format).view(torch.int8)
    return torch.cat([scale_bytes, torch.unflatten(values, 2, (-1, GROUP)).flatten(3)], dim=3).contiguous()


def _in_strips(weight: Tensor, gated: bool, strip: int) -> Tensor:
    parts = weight.unflatten(0, (2 if gated else 1, -1))
    if padding := -parts.shape[1] % (strip if gated else 2 * strip):
        parts = functional.pad(parts, (0, 0, 0, padding))
    if gated:
        return torch.unflatten(parts, 1, (-1, strip)).transpose(0, 1)
    return torch.unflatten(parts[0], 0, (-1, 2, strip))
