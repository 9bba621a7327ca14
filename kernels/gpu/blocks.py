"""Copies whole KV blocks between a pool and a staging buffer, or between two pools."""

import triton
import triton.language as tl
from torch import Tensor

from splitserve.kernels.gpu.launch import Launch, strided

_PIECE_BYTES = 16384  # four 16-byte loads in flight for each thread of eight warps


@triton.jit(do_not_specialize_on_alignment=["source_ids", "target_ids"])
def _copy_blocks(
    source, source_ids, target, target_ids, source_stride, target_stride, block_bytes,
    PIECE_BYTES: tl.constexpr,
):  # fmt: skip
    source += tl.load(source_ids + tl.program_id(0)).to(tl.int64) * source_stride
    target += tl.load(target_ids + tl.program_id(0)).to(tl.int64) * target_stride
    offsets = tl.program_id(1) * PIECE_BYTES + tl.arange(0, PIECE_BYTES)
    inside = offsets < block_bytes
    tl.store(target + offsets, tl.load(source + offsets, inside), inside)


def copy_blocks(source: Tensor, source_ids: Tensor, target: Tensor, target_ids: Tensor) -> Launch:
    """target[target_ids] = source[source_ids], for uint8 [block, byte] tensors and int32 ids.

    No block may be written twice, or both read and written. Bytes move 16 at a time if addresses, strides and
    the size of a block are multiples of 16.
    """
    block_bytes = source.shape[1]
    if target.shape[1] != block_bytes or len(source_ids) != len(target_ids):
        raise ValueError(
            f"cannot copy {len(source_ids)} blocks of {block_bytes} bytes "
            f"to {len(target_ids)} of {target.shape[1]}"
        )
    arguments = strided(source=source, target=target) | {"source_ids": source_ids, "target_ids": target_ids}
    arguments |= {"block_bytes": block_bytes, "PIECE_BYTES": _PIECE_BYTES}
    grid = (len(source_ids), triton.cdiv(block_bytes, _PIECE_BYTES))
    return Launch(_copy_blocks, grid, arguments, num_warps=8)
