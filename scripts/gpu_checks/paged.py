"""A step over a shuffled pool."""

import itertools
import random

import torch

from splitserve.kernels.interface import Batch, StepShape


def paged_step(
    spans: list[tuple[int, int]], block_size: int, device: torch.device
) -> tuple[Batch, StepShape, int]:
    """A chunk for each (start, stop) of positions. Returns its batch, its shape and the pool's blocks."""
    counts = [-(-stop // block_size) for _, stop in spans]
    order = list(range(sum(counts) + 1))
    random.Random(0).shuffle(order)
    unused = iter(order)
    lengths = [stop - start for start, stop in spans]
    starts = [0, *itertools.accumulate(lengths)]

    batch = Batch.allocate(starts[-1], len(spans), max(counts))
    batch.num_tokens[0], batch.num_chunks[0], batch.num_samples[0] = starts[-1], len(spans), len(spans)
    batch.sample_rows[:] = torch.tensor(starts[1:]) - 1
    batch.chunk_starts[:] = torch.tensor(starts)
    for chunk, (span, count) in enumerate(zip(spans, counts, strict=True)):
        rows = slice(starts[chunk], starts[chunk + 1])
        batch.positions[rows], batch.chunk_of_token[rows] = torch.arange(*span), chunk
        batch.block_tables[chunk, :count] = torch.tensor(list(itertools.islice(unused, count)))
    shape = StepShape(starts[-1], len(spans), len(spans), max(lengths), max(stop for _, stop in spans))
    return Batch(**{name: tensor.to(device) for name, tensor in vars(batch).items()}), shape, len(order)
