"""Lays matrices out in the order that the product reads them.

A matrix is a run of panels, and a panel is two strips of `Tiling.strip` outputs, each stored [input, output].
In a gated matrix, a panel's first strip is of the gate and its second is the matching strip of the up matrix.
Outputs are padded with zeros to a whole panel. In bfloat16, the two halves of a strip's outputs are
interleaved, so that a shift widens one half and a mask the other.
"""

import contextlib
import mmap

import torch
from torch import Tensor
from torch.nn import functional

from paged_kernels.cpu.records import CACHE_LINE, round_up
from paged_kernels.cpu.target import Tiling
from paged_kernels.interface import Matrix

_SLAB_BYTES = 256 << 20


class Arena:
    """Hands out consecutive memory in huge pages, so that a step reads its weights as one long stream."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def take(self, size: int) -> Tensor:
        if size > len(self._free):
            slab = mmap.mmap(-1, max(size, _SLAB_BYTES), flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(OSError, AttributeError):  # not every system has huge pages
                slab.madvise(mmap.MADV_HUGEPAGE)
            self._free = torch.frombuffer(slab, dtype=torch.uint8)
        taken, self._free = self._free[:size], self._free[round_up(size, CACHE_LINE) :]
        return taken


def pack(weight: Tensor, bias: Tensor | None, gated: bool, tiling: Tiling, arena: Arena) -> Matrix:
    strips = _in_strips(weight, gated, tiling.strip)  # [panel, strip, output, input]
    if weight.dtype == torch.bfloat16:
        ordered = strips.unflatten(2, (2, tiling.lanes)).permute(0, 1, 4, 3, 2)
    else:
        ordered = strips.permute(0, 1, 3, 2)
    data = arena.take(ordered.numel() * weight.itemsize).view(weight.dtype).view(ordered.shape).copy_(ordered)
    if bias is not None:
        bias = _in_strips(bias.float()[:, None], gated, tiling.strip).flatten().clone()
    return Matrix(data, bias, len(weight) // 2 if gated else len(weight), weight.shape[1], gated)


def _in_strips(weight: Tensor, gated: bool, strip: int) -> Tensor:
    parts = weight.unflatten(0, (2 if gated else 1, -1))
    if padding := -parts.shape[1] % (strip if gated else 2 * strip):
        parts = functional.pad(parts, (0, 0, 0, padding))
    if gated:
        return torch.unflatten(parts, 1, (-1, strip)).transpose(0, 1)
    return torch.unflatten(parts[0], 0, (-1, 2, strip))
