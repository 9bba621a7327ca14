"""Steps over a paged pool, for testing the Triton kernels that read and write it."""

import mmap
from itertools import accumulate

import torch

from splitserve.kernels.interface import Batch, StepShape

SPARE = 3
"""How many stale chunks, and stale rows, follow the live ones."""


def shuffled_tables(lengths, block_size):
    """A block table for each length, and the size of a pool whose first and last blocks are in use."""
    counts = [-(-length // block_size) for length in lengths]
    blocks = sum(counts) + SPARE
    inner = (1 + torch.randperm(blocks - 2, generator=torch.Generator().manual_seed(blocks))).tolist()
    order = [blocks - 1, 0, *inner]
    return [order[end - count : end] for count, end in zip(counts, accumulate(counts), strict=True)], blocks


def describe(spans, tables, device, sample_rows=()):
    """The batch with a chunk for each (start, stop) of positions.

    What follows the live entries looks like work left by an earlier step, on block 0, so that a kernel that
    trusted it would do visible harm.
    """
    starts = [0, *accumulate(stop - start for start, stop in spans)]
    tokens = starts[-1]
    batch = Batch.allocate(
        tokens + SPARE, max(len(spans), len(sample_rows)) + SPARE, max(map(len, tables)) + 1
    )
    batch.num_tokens[0], batch.num_chunks[0], batch.num_samples[0] = tokens, len(spans), len(sample_rows)
    batch.chunk_starts[: len(starts) + SPARE] = torch.tensor(
        [*starts, *range(tokens + 1, tokens + SPARE + 1)]
    )
    batch.sample_rows[: len(sample_rows)] = torch.tensor(sample_rows)
    for chunk, (span, table) in enumerate(zip(spans, tables, strict=True)):
        batch.positions[starts[chunk] : starts[chunk + 1]] = torch.arange(*span)
        batch.chunk_of_token[starts[chunk] : starts[chunk + 1]] = chunk
        batch.block_tables[chunk, : len(table)] = torch.tensor(table)
    batch.chunk_of_token[tokens:] = len(spans)
    return Batch(**{name: tensor.to(device) for name, tensor in vars(batch).items()})


def exact_shape(spans, samples=0):
    lengths = [stop - start for start, stop in spans]
    return StepShape(sum(lengths), len(spans), samples, max(lengths), max(stop for _, stop in spans))


def padded_shape(spans, samples=0):
    """The bounds of a graph that these chunks do not fill."""
    exact = exact_shape(spans, samples)
    return StepShape(
        exact.tokens + SPARE, exact.chunks + SPARE, samples + SPARE, exact.longest_chunk, 1 << 17
    )


def pool_beyond_32_bits(block_shape, blocks, device):
    """A float16 pool whose last `blocks` lie past element 2^31. On a CPU, untouched pages take no memory."""
    block_elements = torch.Size(block_shape).numel()
    elements = ((1 << 31) // block_elements + 1 + blocks) * block_elements
    if torch.device(device).type != "cpu":
        return torch.empty(elements, dtype=torch.float16, device=device).view(-1, *block_shape)
    memory = mmap.mmap(-1, 2 * elements, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    return torch.frombuffer(memory, dtype=torch.float16).view(-1, *block_shape)


def same_bits(a, b):
    """Equality under which NaN equals itself."""
    return torch.equal(a.cpu().contiguous().view(torch.uint8), b.cpu().contiguous().view(torch.uint8))
