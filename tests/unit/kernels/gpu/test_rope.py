import pytest
import torch

from splitserve.kernels.gpu.attention import LAYOUT, head_elements
from splitserve.kernels.gpu.rope import rope_and_cache
from splitserve.kernels.operands import Heads
from splitserve.kernels.reference import ReferenceKernels
from support.engine.paged_steps import (
    SPARE,
    describe,
    exact_shape,
    padded_shape,
    pool_beyond_32_bits,
    same_bits,
    shuffled_tables,
)

SPANS = [(0, 3), (126, 130), (47, 48)]
TOKENS = 8


def inputs(heads, dtype):
    """Rows of a wider buffer, so that the stride is not the width, and a table of rotations."""
    generator = torch.Generator().manual_seed(0)
    qkv = torch.randn(TOKENS + SPARE, heads.qkv_width + 16, generator=generator).to(dtype)
    angles = 6 * torch.rand(130, heads.head_dim // 2, generator=generator)
    return qkv, torch.cat([angles.cos(), angles.sin()], dim=1)


def run_both(heads, qkv, rotations, cache_dtype, device):
    """The kernel's rows and pool, then the reference's. The step is padded, and the pool begins as NaN."""
    tables, blocks = shuffled_tables([stop for _, stop in SPANS], heads.block_size)
    pool = torch.full((blocks, 2, heads.kv_heads, head_elements(heads)), torch.nan, dtype=cache_dtype)
    got_qkv, got_pool = qkv.to(device, copy=True), pool.to(device, copy=True)
    batch = describe(SPANS, tables, device)
    rows = got_qkv[:, : heads.qkv_width]
    rope_and_cache(rows, rotations.to(device), got_pool[:, 1], heads, batch, padded_shape(SPANS)).run()

    wanted = qkv.to(torch.float32, copy=True)
    batch = describe(SPANS, tables, "cpu")
    ReferenceKernels().rope_and_cache(wanted[:, : heads.qkv_width], rotations, pool[:, 1], heads, batch)
    return got_qkv.cpu(), got_pool.cpu(), wanted.to(qkv.dtype), pool


def check(heads, dtype, cache_dtype, device):
    qkv, rotations = inputs(heads, dtype)
    got_qkv, got_pool, wanted_qkv, wanted_pool = run_both(heads, qkv, rotations, cache_dtype, device)
    torch.testing.assert_close(got_qkv, wanted_qkv)
    torch.testing.assert_close(got_pool, wanted_pool, equal_nan=True)
    assert got_pool.isfinite().sum() == TOKENS * 2 * heads.kv_heads * heads.head_dim
    assert same_bits(got_qkv[TOKENS:], qkv[TOKENS:])
    assert same_bits(got_qkv[:, heads.query_width :], qkv[:, heads.query_width :])


@pytest.mark.parametrize(("head_dim", "rotary_dim"), [(128, 96), (96, 2), (20, 10)])
def test_only_the_dims_that_the_table_covers_are_rotated(head_dim, rotary_dim, device):
    heads = Heads(4, 2, head_dim, 16)
    qkv, rotations = inputs(heads, torch.float32)
    rotations = rotations[:, :rotary_dim].contiguous()
    got_qkv, got_pool, *wanted = run_both(heads, qkv, rotations, torch.float32, device)
    torch.testing.assert_close([got_qkv, got_pool], wanted, equal_nan=True)
    assert same_bits(got_qkv[:, rotary_dim:head_dim], qkv[:, rotary_dim:head_dim])


def test_the_layout_is_the_references():
    assert ReferenceKernels.layout == LAYOUT


@pytest.mark.parametrize(
    "heads",
    [
        Heads(4, 2, 16, 16),
        Heads(9, 3, 64, 32),
        Heads(5, 5, 80, 48),
        Heads(21, 3, 96, 64),
        Heads(32, 8, 128, 16),
        Heads(17, 1, 256, 128),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_it_matches_the_reference_and_changes_no_other_slot(heads, dtype, device):
    check(heads, dtype, dtype, device)


@pytest.mark.parametrize(
    ("dtype", "cache_dtype"),
    [
        (torch.float32, torch.float16),
        (torch.float16, torch.float32),
        pytest.param(torch.bfloat16, torch.bfloat16, marks=pytest.mark.gpu),
        pytest.param(torch.bfloat16, torch.float16, marks=pytest.mark.gpu),
        pytest.param(torch.float16, torch.bfloat16, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_the_cache_has_a_type_of_its_own(dtype, cache_dtype, device):
    check(Heads(8, 2, 64, 16), dtype, cache_dtype, device)


def test_values_too_large_for_the_cache_saturate_but_nan_is_not_hidden(device):
    heads = Heads(2, 1, 32, 16)
    qkv, rotations = inputs(heads, torch.float32)
    qkv[:, heads.query_width :] *= 1e6
    qkv[0, heads.qkv_width - 1] = torch.nan
    _, got_pool, _, wanted_pool = run_both(heads, qkv, rotations, torch.float16, device)
    torch.testing.assert_close(got_pool, wanted_pool, equal_nan=True)
    assert set(got_pool[got_pool.abs() >= 65504].tolist()) == {-65504, 65504}


def test_blocks_beyond_32_bit_offsets_get_what_low_blocks_do(device):
    heads = Heads(4, 2, 32, 16)
    qkv, rotations = inputs(heads, torch.float16)
    tables, blocks = shuffled_tables([stop for _, stop in SPANS], heads.block_size)
    pool = pool_beyond_32_bits((2, heads.kv_heads, head_elements(heads)), blocks, device)
    for first in (0, len(pool) - blocks):
        pool[first : first + blocks] = torch.nan
        batch = describe(SPANS, [[first + block for block in table] for table in tables], device)
        rows = qkv.to(device, copy=True)
        rope_and_cache(rows, rotations.to(device), pool[:, 1], heads, batch, exact_shape(SPANS)).run()
    assert pool[-blocks:].isfinite().any()
    assert same_bits(pool[-blocks:], pool[:blocks])
