import random
from dataclasses import replace
from itertools import pairwise

import pytest
import torch

from splitserve.kernels.gpu.attention import attention, head_elements, shapes_to_warm, split_scratch
from splitserve.kernels.gpu.card import find_card
from splitserve.kernels.gpu.launch import Card
from splitserve.kernels.interface import Batch, StepShape
from splitserve.kernels.operands import Heads
from support.engine.paged_steps import (
    SPARE,
    describe,
    exact_shape,
    padded_shape,
    pool_beyond_32_bits,
    same_bits,
    shuffled_tables,
)

H100 = Card("sm_90", 132, 227 << 10)
UNTOUCHED = 77.0
TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 3e-2}

MIXED = [(0, 45), (129, 130), (61, 66), (0, 1), (100, 128)]
DECODE = [(0, 1), (63, 64), (64, 65), (200, 201)]
VERIFY = [(30, 34), (126, 131), (15, 16)]


@pytest.fixture
def card(device):
    """With no multiprocessors to fill, nothing is split. Tests of splitting give it some."""
    return find_card(device)._replace(multiprocessors=0)


class Sequences:
    """Random sequences, whose keys and values lie in shuffled blocks of a pool that is otherwise NaN."""

    def __init__(self, heads, lengths, device, dtype=torch.float32, cache_dtype=None):
        self.heads, self.device, self.dtype = heads, device, dtype
        generator = torch.Generator().manual_seed(0)
        self.queries = [
            (2 * torch.randn(length, heads.query_heads, heads.head_dim, generator=generator)).to(dtype)
            for length in lengths
        ]
        self.entries = [
            torch.randn(length, heads.kv_heads, 2, heads.head_dim, generator=generator).to(
                cache_dtype or dtype
            )
            for length in lengths
        ]
        self.tables, self.blocks = shuffled_tables(lengths, heads.block_size)

    def cache(self, spans):
        """One layer of a pool that holds only what the spans' queries may see."""
        heads = self.heads
        shape = (self.blocks, 2, heads.kv_heads, 2, heads.block_size, heads.head_dim)
        pool = torch.full(shape, torch.nan, dtype=self.entries[0].dtype)
        for sequence, (start, stop) in spans.items():
            seen = torch.arange(max(0, start + 1 - (heads.window or stop)), stop)
            blocks = torch.tensor(self.tables[sequence])[seen // heads.block_size]
            pool[blocks, 1, :, :, seen % heads.block_size] = self.entries[sequence][seen]
        return pool.to(self.device).flatten(3)[:, 1]

    def dense(self, spans):
        """Attention as its definition has it, in float64 and without the pool."""
        heads, results = self.heads, []
        for sequence, (start, stop) in spans.items():
            entries = self.entries[sequence][:stop].double()
            keys, values = entries.repeat_interleave(heads.query_heads // heads.kv_heads, dim=1).unbind(2)
            scores = torch.einsum("qhd,khd->hqk", self.queries[sequence][start:stop].double(), keys)
            distances = torch.arange(start, stop)[:, None] - torch.arange(stop)
            hidden = (distances < 0) | (distances >= (heads.window or stop))
            weights = (scores / heads.head_dim**0.5).masked_fill(hidden, -torch.inf).softmax(-1)
            results.append(torch.einsum("hqk,khd->qhd", weights, values).flatten(1))
        return torch.cat(results)

    def attend(self, spans, card, *, bounds=padded_shape, samples=None, deterministic=False, cache=None):
        """The live rows of the result, having checked that no other memory changed."""
        heads = self.heads
        queries = torch.cat([self.queries[sequence][slice(*span)] for sequence, span in spans.items()])
        qkv = torch.full((len(queries) + SPARE, heads.qkv_width), torch.nan, dtype=self.dtype)
        qkv[: len(queries), : heads.query_width] = queries.flatten(1)
        live = len(queries) if samples is None else len(samples)
        out = torch.full((len(qkv), heads.query_width + 16), UNTOUCHED, dtype=self.dtype, device=self.device)
        tables = [self.tables[sequence] for sequence in spans]
        batch = describe(list(spans.values()), tables, self.device, samples or ())
        self.launches = attention(
            qkv.to(self.device),
            self.cache(spans) if cache is None else cache,
            heads,
            batch,
            out[:, : heads.query_width],
            bounds(list(spans.values()), len(samples or ())),
            card,
            scratch=None if deterministic else split_scratch(heads, card, self.device).fill_(torch.nan),
            samples_only=samples is not None,
        )
        for launch in self.launches:
            launch.run()
        assert (out[live:] == UNTOUCHED).all()
        assert (out[:, heads.query_width :] == UNTOUCHED).all()
        return out[:live, : heads.query_width].cpu()


def check(heads, spans, card, device, dtype=torch.float32, cache_dtype=None, **options):
    """Compare with dense attention, and return the launches."""
    sequences = Sequences(heads, [stop for _, stop in spans], device, dtype, cache_dtype)
    spans = dict(enumerate(spans))
    got = sequences.attend(spans, card, **options)
    wanted = sequences.dense(spans)[options.get("samples") or slice(None)]
    torch.testing.assert_close(got.double(), wanted, atol=TOLERANCE[dtype], rtol=TOLERANCE[dtype])
    return sequences.launches


@pytest.mark.parametrize("spans", [MIXED, DECODE, VERIFY], ids=["mixed", "decode", "verify"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("bounds", [exact_shape, padded_shape])
def test_ragged_batches_match_dense_attention_whatever_lies_past_their_ends(
    spans, dtype, bounds, card, device
):
    check(Heads(8, 2, 32, 16), spans, card, device, dtype, bounds=bounds)


@pytest.mark.parametrize(
    "heads",
    [
        Heads(2, 2, 16, 16),
        Heads(3, 1, 64, 32),
        Heads(7, 1, 80, 128),
        Heads(8, 1, 96, 48),
        Heads(16, 1, 128, 64),
        Heads(2, 1, 256, 16),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_every_size_of_head_group_and_block(heads, dtype, card, device):
    check(heads, [(120, 139), (70, 71)], card, device, dtype)
    assert (
        len(check(heads, [(150, 151)], card._replace(multiprocessors=2), device, dtype, bounds=exact_shape))
        == 2
    )


def test_a_group_may_be_taller_than_a_tile(card, device):
    check(Heads(71, 1, 16, 16), [(40, 41), (3, 5)], card, device)
    check(Heads(71, 1, 16, 16), [(40, 41), (3, 5)], card, device, samples=[0, 2])


@pytest.mark.parametrize(
    ("dtype", "cache_dtype"), [(torch.float32, torch.float16), (torch.float16, torch.float32)], ids=str
)
def test_the_cache_has_a_type_of_its_own(dtype, cache_dtype, card, device):
    check(Heads(4, 2, 32, 16), VERIFY, card, device, dtype, cache_dtype)


def test_a_long_chunk_is_found_after_hundreds_of_short_ones(card, device):
    sequences = Sequences(Heads(1, 1, 16, 16), [1] * 258 + [40], device)
    spans = {index: (0, len(queries)) for index, queries in enumerate(sequences.queries)}
    got = sequences.attend(spans, card)
    torch.testing.assert_close(got, sequences.dense(spans).float())


@pytest.mark.parametrize("window", [1, 20, 64, 150])
def test_a_window_hides_earlier_slots_even_if_they_hold_nan(window, card, device):
    heads = Heads(2, 1, 32, 16, window)
    check(heads, [(0, 70), (230, 300), (191, 192), (213, 214)], card, device, torch.float16)


@pytest.mark.parametrize(
    ("spans", "window"),
    [
        ([(700, 701), (0, 1), (128, 129)], None),
        ([(254, 259), (3, 4)], None),
        ([(505, 545)], None),
        ([(700, 701), (20, 21)], 300),
        ([(760, 800)], 520),
    ],
    ids=["decode", "verify", "prefill", "windowed decode", "windowed prefill"],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_splits_follow_the_live_lengths(spans, window, dtype, card, device):
    """The bounds are a graph's, so some splits are empty, and in others only some rows see a key."""
    first, _ = check(Heads(2, 1, 32, 16, window), spans, card._replace(multiprocessors=12), device, dtype)
    assert first.grid[1] > 1


def test_more_splits_than_are_merged_at_once(card, device):
    heads, spans = Heads(1, 1, 16, 128), [(4400, 4401)]
    _, merge = check(
        heads, spans, card._replace(multiprocessors=8), device, torch.float16, bounds=exact_shape
    )
    assert merge.arguments["splits"] > merge.arguments["TILE_SPLITS"]


@pytest.mark.parametrize("multiprocessors", [0, 4], ids=["whole", "split"])
def test_only_the_sampled_rows_are_computed(multiprocessors, card, device):
    card = card._replace(multiprocessors=multiprocessors)
    launches = check(Heads(4, 2, 32, 16), MIXED, card, device, samples=[44, 45, 48, 50])
    assert len(launches) == (2 if multiprocessors else 1)


def test_a_step_without_samples_writes_nothing(card, device):
    sequences = Sequences(Heads(2, 1, 16, 16), [9], device)
    for bounds in (exact_shape, padded_shape):
        assert len(sequences.attend({0: (0, 9)}, card, bounds=bounds, samples=[])) == 0


def test_scores_far_apart_neither_overflow_nor_vanish(card, device):
    sequences, spans = Sequences(Heads(2, 1, 16, 16), [300], device), {0: (297, 300)}
    sequences.queries[0] *= 100
    got = sequences.attend(spans, card._replace(multiprocessors=2))
    torch.testing.assert_close(got, sequences.dense(spans).float(), atol=1e-3, rtol=1e-3)


def test_blocks_beyond_32_bit_offsets_give_what_low_blocks_do(card, device):
    sequences = Sequences(Heads(4, 2, 32, 16), [stop for _, stop in VERIFY], device, torch.float16)
    spans = dict(enumerate(VERIFY))
    low = sequences.attend(spans, card)
    cache = sequences.cache(spans)
    pool = pool_beyond_32_bits((2, *cache.shape[1:]), len(cache), device)
    pool[-len(cache) :, 1] = cache
    sequences.tables = [[len(pool) - len(cache) + block for block in table] for table in sequences.tables]
    assert same_bits(sequences.attend(spans, card, cache=pool[:, 1]), low)


@pytest.mark.parametrize("window", [None, 50])
@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)], ids=str
)
def test_deterministic_bits_depend_on_neither_batch_nor_chunks(window, dtype, card, device):
    sequences = Sequences(Heads(3, 1, 32, 16, window), [140, 30], device, dtype)
    card = card._replace(multiprocessors=132)
    whole = sequences.attend({0: (0, 140)}, card, bounds=exact_shape, deterministic=True)
    torch.testing.assert_close(
        whole.double(), sequences.dense({0: (0, 140)}), atol=TOLERANCE[dtype], rtol=0.02
    )
    for start, stop in pairwise([0, 1, 38, 63, 64, 65, 70, 139, 140]):
        beside = start % 7 + 1
        got = sequences.attend({1: (30 - beside, 30), 0: (start, stop)}, card, deterministic=True)
        assert same_bits(got[beside:], whole[start:stop])
    sampled = sequences.attend({0: (0, 140)}, card, deterministic=True, samples=[77, 139])
    assert same_bits(sampled, whole[[77, 139]])


def plan(heads, shape, card, deterministic=False, samples_only=False):
    """A step's launches, on tensors without memory."""
    qkv, out = (torch.empty(1, width, device="meta").half() for width in (heads.qkv_width, heads.query_width))
    cache = torch.empty(1, heads.kv_heads, head_elements(heads), device="meta").half()
    scratch = None if deterministic else split_scratch(heads, card, "meta")
    batch = Batch.allocate(1, 1, 1)
    return attention(qkv, cache, heads, batch, out, shape, card, scratch=scratch, samples_only=samples_only)


def variant(launch):
    """At least all that Triton keys a compiled kernel on. A tensor's address is the same at every step."""
    kernel = launch.kernel
    free = (
        kernel.do_not_specialize
        if hasattr(kernel, "do_not_specialize")
        else kernel.kwargs["do_not_specialize"]
    )
    values = {
        name: value.dtype if isinstance(value, torch.Tensor) else value
        for name, value in launch.arguments.items()
        if name not in free
    }
    return kernel.fn.__name__, launch.num_warps, launch.num_stages, *values.items()


def random_shape(rng, limits):
    def up_to(limit):
        return min(limit, round(limit ** rng.uniform(0, 1.3)))

    context = up_to(limits.longest_context)
    longest = up_to(min(limits.longest_chunk, limits.tokens, context))
    chunks = up_to(min(limits.chunks, limits.tokens - longest + 1))
    tokens = rng.randint(longest + chunks - 1, min(limits.tokens, longest * chunks))
    return StepShape(tokens, chunks, rng.randint(0, chunks), longest, context)


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("group", [1, 3, 4, 16, 71])
@pytest.mark.parametrize(
    "limits",
    [StepShape(8192, 256, 256, 8192, 1 << 17), StepShape(64, 8, 8, 5, 2048), StepShape(512, 4, 4, 512, 100)],
    ids=["large", "short chunks", "short contexts"],
)
def test_warming_launches_every_variant_that_a_step_can(limits, group, deterministic):
    heads, rng = Heads(2 * group, 2, 128, 16), random.Random(0)
    shapes = shapes_to_warm(heads, H100, limits, deterministic)
    assert len(shapes) <= 3
    assert all(value <= limit for shape in shapes for value, limit in zip(shape, limits, strict=True))
    warmed = {variant(launch) for shape in shapes for launch in plan(heads, shape, H100, deterministic)}
    launched = {
        variant(launch)
        for _ in range(150)
        for launch in plan(heads, random_shape(rng, limits), H100, deterministic, rng.random() < 0.2)
    }
    assert launched == warmed


def test_the_grid_grows_with_the_tokens_and_not_with_chunks_times_the_longest():
    heads = Heads(32, 8, 128, 16)
    (launch,) = plan(heads, StepShape(8192, 256, 256, 8192 - 255, 8192), H100)
    needed = (8192 - 255) * 4 // launch.arguments["TILE_ROWS"] + 255
    assert launch.grid[0] * launch.grid[1] < 1.05 * needed * heads.kv_heads


def test_one_long_sequence_is_spread_over_the_card_and_a_full_batch_is_not_split():
    heads = Heads(32, 8, 128, 16)
    alone, _ = plan(heads, StepShape(1, 1, 1, 1, 8192), H100)
    assert alone.grid[0] * alone.grid[1] >= H100.multiprocessors
    assert len(plan(heads, StepShape(256, 256, 256, 1, 8192), H100)) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("head_dim", [64, 80, 96, 128, 256])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_real_models_steps(head_dim, dtype, card, device):
    heads, card = Heads(32, 8, head_dim, 16), card._replace(multiprocessors=132)
    check(heads, [(1000, 2100), (4095, 4096), (0, 333), (700, 705)], card, device, dtype)
    check(heads, [(length, length + 1) for length in range(0, 4096, 311)], card, device, dtype)
    check(heads, [(8000, 8005)], card, device, dtype)
    check(replace(heads, window=1024), [(1500, 2100), (4095, 4096)], card, device, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "cache_dtype"), [(torch.bfloat16, torch.float16), (torch.float16, torch.bfloat16)], ids=str
)
def test_the_two_short_types_mix(dtype, cache_dtype, card, device):
    check(Heads(8, 2, 128, 16), MIXED, card, device, dtype, cache_dtype)
