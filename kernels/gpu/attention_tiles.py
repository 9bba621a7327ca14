"""Attention's tile sizes. They follow from registers and shared memory, and have not been tuned by timing."""

from typing import NamedTuple

from splitserve.kernels.gpu.launch import Card

HEIGHTS = (16, 64, 128)
"""The rows that a tile may aim for: one tensor-core product, one Hopper warp group's, and two of those."""

_DETERMINISTIC_HEIGHT = 64
_SMALLEST_SIDE = 16
_SPARE_BYTES = 4096
"""Shared memory for block numbers, reductions and barriers."""


class Tiles(NamedTuple):
    rows: int
    keys: int
    dim: int
    warps: int
    stages: int


def tile_height(chunk_rows: int, deterministic: bool) -> int:
    """The height for a step whose longest chunk has that many rows. Nothing else of a step selects tiles."""
    if deterministic:
        return _DETERMINISTIC_HEIGHT
    return next((height for height in HEIGHTS if chunk_rows <= height), HEIGHTS[-1])


def choose_tiles(height: int, head_dim: int, element_bytes: int, card: Card) -> Tiles:
    """`element_bytes` is that of the wider of the activations and the cache."""
    dim = max(_SMALLEST_SIDE, 1 << (head_dim - 1).bit_length())
    if element_bytes == 4:
        # Exact float32 products use no tensor cores, and hold both operands in registers.
        rows, keys = min(height, 32), 32 if dim <= 128 else 16
    elif dim > 128:
        rows, keys = min(height, 64), 32
    else:
        rows, keys = height, 64
    amd = card.architecture.startswith("gfx")
    warps = 8 if (rows > 64 or dim > 128) and not amd else 4

    def fits(keys: int, buffers: int) -> bool:
        elements = rows * dim + rows * keys + buffers * 2 * keys * dim
        return elements * element_bytes + _SPARE_BYTES <= card.shared_memory_bytes

    if amd:
        # AMD cards stage loads in registers, and keep one tile of keys and values in shared memory.
        while keys > _SMALLEST_SIDE and not fits(keys, 1):
            keys //= 2
        return Tiles(rows, keys, dim, warps, stages=2)
    while keys > _SMALLEST_SIDE and not fits(keys, 2):
        keys //= 2
    # A key's address is itself loaded, so each tile that is fetched ahead takes two stages of the pipeline.
    return Tiles(rows, keys, dim, warps, stages=5 if fits(keys, 3) else 3)
