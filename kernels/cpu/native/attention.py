"""The kernels that touch the paged cache.

One head of one block is a run of tiles, each holding `LANES` tokens: first their keys as [dim, token], then
their values as [group of `LANES` dims, token, dim in the group]. Both products thus read memory in order, and
neither sums across lanes: lanes are keys in the first and dims in the second.
"""

from typing import Any

import numpy as np

from splitserve.kernels.cpu import records
from splitserve.kernels.cpu.native.elementary import exp2
from splitserve.kernels.cpu.native.elements import element_writer
from splitserve.kernels.cpu.native.language import Record, floats_at, helper, ints_at, kernel, longs_at
from splitserve.kernels.cpu.native.norm import normalise
from splitserve.kernels.cpu.native.tiles import key_product, value_product
from splitserve.kernels.cpu.native.vectors import (
    VECTOR_BYTES,
    first_lanes,
    fma,
    lane_max,
    lane_sum,
    load,
    load_first,
    maximum,
    splat,
    store,
    store_first,
    where,
)
from splitserve.kernels.cpu.records import ITEM_BYTES, LANES, SPAN, TILE_ROWS
from splitserve.kernels.cpu.target import Tiling

_SPAN_TILES = SPAN // LANES
_NO_SCORE = float(np.finfo(np.float32).min)  # finite, or a span before a query's window would turn it NaN

# What a query carries from span to span, in bytes from the start of its row of scratch.
_HIGHEST = 0  # the highest score so far, in every lane
_TOTALS = VECTOR_BYTES  # lane by lane, the sum of the weights so far
_RESCALE = 2 * VECTOR_BYTES  # what the latest span multiplied earlier weights by
_MIXED = 3 * VECTOR_BYTES  # the weighted sum of values so far; the scaled query follows it


@helper
def _tile_address(op: Record, chunk: int, head: int, position: int) -> Any:
    block = ints_at(op.block_tables + chunk * op.table_stride)[position // op.block_size]
    tile = position % op.block_size // LANES
    return op.cache + block * op.block_stride + head * op.head_stride + tile * op.tile_bytes


def rope_and_cache(dtype: str) -> Any:
    write, size = element_writer(dtype), ITEM_BYTES[dtype]

    def task(op: Record, first_row: int, end_row: int, _column: int, _scratch: int) -> None:
        dims, half = op.head_dim, op.rotary_dim // 2
        for row in range(first_row, end_row):
            position = ints_at(op.positions)[row]
            qkv, rotation = op.qkv + row * op.qkv_stride, op.rotations + 4 * position * op.rotary_dim
            if op.query_weight:
                for head in range(op.query_heads + op.kv_heads):
                    weight = op.query_weight if head < op.query_heads else op.key_weight
                    normalise(qkv + 4 * head * dims, weight, op.eps, qkv + 4 * head * dims, dims)
            for i in range(0, half, LANES):
                cos, sin = (
                    load_first(rotation + 4 * i, half - i),
                    load_first(rotation + 4 * (half + i), half - i),
                )
                for head in range(op.query_heads + op.kv_heads):
                    pair = qkv + 4 * (head * dims + i)
                    low, high = load_first(pair, half - i), load_first(pair + 4 * half, half - i)
                    store_first(pair, low * cos - high * sin, half - i)
                    store_first(pair + 4 * half, high * cos + low * sin, half - i)

            slot = position % LANES
            for head in range(op.kv_heads):
                tile = _tile_address(op, ints_at(op.chunk_of_token)[row], head, position)
                key = floats_at(qkv + 4 * (op.query_heads + head) * dims)
                value = floats_at(qkv + 4 * (op.query_heads + op.kv_heads + head) * dims)
                for i in range(dims):
                    write(tile + (i * LANES + slot) * size, key[i])
                    write(tile + ((dims + i - i % LANES + slot) * LANES + i % LANES) * size, value[i])

    return kernel(records.ROPE_AND_CACHE, task)


@helper
def _list_tiles(op: Record, chunk: int, head: int, start: int, stop: int, table: int) -> None:
    for index in range(_SPAN_TILES):
        longs_at(table)[index] = _tile_address(op, chunk, head, min(start + index * LANES, stop - 1))


@helper
def _hide_first(scores: int, hidden: int) -> None:
    """Hide the keys of a span that lie before a query's window."""
    for i in range(0, hidden, LANES):
        store(scores + 4 * i, where(first_lanes(hidden - i), splat(-np.inf), load(scores + 4 * i)))


@helper
def _weigh(scores: int, visible: int, tiles: int, state: int) -> None:
    """One step of online softmax: turn a query's scores for a span into weights, in place.

    Keys that the query cannot see weigh exactly zero, and leave its state exactly as it was. So it does not
    matter how far later queries of the same tile make the span reach.
    """
    for index in range(max(visible, 0) // LANES, tiles):
        address = scores + index * VECTOR_BYTES
        store(address, where(first_lanes(visible - index * LANES), load(address), splat(-np.inf)))
    highest = before = load(state + _HIGHEST)
    for index in range(tiles):
        highest = maximum(load(scores + index * VECTOR_BYTES), highest)
    highest = splat(lane_max(highest))
    rescale = exp2(before - highest)
    totals = load(state + _TOTALS) * rescale
    for index in range(tiles):
        weights = exp2(load(scores + index * VECTOR_BYTES) - highest)
        store(scores + index * VECTOR_BYTES, weights)
        totals = totals + weights
    store(state + _HIGHEST, highest)
    store(state + _TOTALS, totals)
    store(state + _RESCALE, rescale)


@helper
def _start_query(op: Record, query: int, state: int, width: int) -> None:
    store(state + _HIGHEST, splat(_NO_SCORE))
    store(state + _TOTALS, splat(0.0))
    for i in range(0, op.head_dim, LANES):
        store(state + _MIXED + 4 * i, splat(0.0))
        store(state + _MIXED + width + 4 * i, load_first(query + 4 * i, op.head_dim - i) * op.scale)


@helper
def _finish_query(op: Record, state: int, out: int) -> None:
    total = lane_sum(load(state + _TOTALS))
    for i in range(0, op.head_dim, LANES):
        store_first(out + 4 * i, load(state + _MIXED + 4 * i) / total, op.head_dim - i)


@helper
def _merge(mixed: int, state: int, width: int) -> None:
    """Add a span's weighted sum of values to that of the spans before it."""
    for offset in range(0, width, VECTOR_BYTES):
        address = state + _MIXED + offset
        store(address, fma(load(address), load(state + _RESCALE), load(mixed + offset)))


def attention(dtype: str, tiling: Tiling) -> Any:
    """A task is one KV head for up to `tile_tokens` tokens of a chunk, with the query heads that share it.

    There is a task for every token, and those that do not begin such a run do nothing.
    """
    score, mix, size = key_product(dtype, tiling), value_product(dtype, tiling), ITEM_BYTES[dtype]

    def task(op: Record, out_row: int, _end_row: int, head: int, scratch: int) -> None:
        first_row = ints_at(op.select)[out_row] if op.select else out_row
        chunk = ints_at(op.chunk_of_token)[first_row]
        if not op.select and (first_row - ints_at(op.chunk_starts)[chunk]) % op.tile_tokens:
            return
        tokens = 1 if op.select else min(op.tile_tokens, ints_at(op.chunk_starts)[chunk + 1] - first_row)
        position = ints_at(op.positions)[first_row]
        dims, group = op.head_dim, op.query_heads // op.kv_heads
        queries, context = tokens * group, position + tokens
        dim_groups = (dims + LANES - 1) // LANES
        width, values_offset = dim_groups * VECTOR_BYTES, dims * LANES * size

        # `attention_scratch_bytes` in backend.py is the sum of these.
        tiles, next_tiles, scores = scratch, scratch + 8 * _SPAN_TILES, scratch + 16 * _SPAN_TILES
        mixed, mixed_stride = scores + TILE_ROWS * 4 * SPAN, width + 3 * VECTOR_BYTES
        states, stride = mixed + TILE_ROWS * mixed_stride, _MIXED + 2 * width

        for q in range(queries):
            query = op.qkv + (first_row + q // group) * op.qkv_stride + 4 * (head * group + q % group) * dims
            _start_query(op, query, states + q * stride, width)
        window = op.window if op.window else context
        begin = max(position + 1 - window, 0) // SPAN * SPAN  # spans stay put as the window slides
        _list_tiles(op, chunk, head, begin, context, next_tiles)
        for start in range(begin, context, SPAN):
            tiles, next_tiles = next_tiles, tiles
            more = start + SPAN < context  # if not, the next task is likely to be the next head
            _list_tiles(
                op, chunk, head if more else head + 1, start + SPAN if more else begin, context, next_tiles
            )
            for first in range(max(start - position, 0) * group, queries, TILE_ROWS):
                rows, state = min(TILE_ROWS, queries - first), states + first * stride
                keys = min(SPAN, position + (first + rows - 1) // group + 1 - start)
                count = (keys + LANES - 1) // LANES
                score(rows, state + _MIXED + width, stride, dims, tiles, count, values_offset, scores)
                for r in range(rows):
                    visible = position + (first + r) // group + 1 - start
                    if visible > window:
                        _hide_first(scores + r * 4 * SPAN, min(visible - window, SPAN))
                    _weigh(scores + r * 4 * SPAN, visible, count, state + r * stride)
                mix(rows, scores, keys, tiles, next_tiles, values_offset, dim_groups, mixed, mixed_stride)
                for r in range(rows):
                    _merge(mixed + r * mixed_stride, state + r * stride, width)
        for q in range(queries):
            out = op.out + (out_row + q // group) * op.out_stride + 4 * (head * group + q % group) * dims
            _finish_query(op, states + q * stride, out)

    return kernel(records.ATTENTION, task)
