"""Decode steps as graphs: one recording for each bucket of batch sizes, replayed with a single launch.

A step is padded to its bucket by doing nothing. The recording's grids and products cover the whole bucket,
and every kernel that touches the pool reads the live count from the batch, so a padding row needs no slot.
"""

import bisect
from collections.abc import Callable
from functools import partial

import torch

from splitserve.kernels.interface import Replay, StepShape

Record = Callable[[Callable[[], None]], Callable[[], None]]
"""Given a function that launches kernels, one that launches the same kernels with the same arguments."""

_LARGEST_BUCKET = 512
"""Beyond this a step runs for longer than its launches take, so a graph would save nothing."""


def buckets(most_sequences: int) -> list[int]:
    """Ascending. Padding is nearly free while a step waits for the weights, and at most an eighth after."""
    most = min(most_sequences, _LARGEST_BUCKET)
    sizes = (1, 2, 4, *range(8, 128, 8), *range(128, 256, 16), *range(256, _LARGEST_BUCKET, 32))
    return [*(size for size in sizes if size < most), most]


class DecodeGraphs:
    """A `Replay` that runs steps of one-token chunks as graphs, and any other step as `eager` does."""

    def __init__(self, eager: Replay, limits: StepShape, record: Record) -> None:
        self._eager = eager
        self._sizes = buckets(limits.chunks)
        # Largest first, so that the others fit in the memory that it leaves in their common pool.
        self._graphs = {
            size: record(partial(eager, StepShape(size, size, size, 1, limits.longest_context)))
            for size in reversed(self._sizes)
        }

    def __call__(self, shape: StepShape) -> None:
        if shape.longest_chunk == 1 and shape.tokens <= self._sizes[-1]:
            self._graphs[self._sizes[bisect.bisect_left(self._sizes, shape.tokens)]]()
        else:
            self._eager(shape)


class CudaRecorder:
    """A `Record` that makes CUDA graphs, which share one memory pool. It has not yet run on hardware."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, launch: Callable[[], None]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(self._device):
            # Nothing may be compiled or loaded during a capture, and cuBLAS sets itself up for each stream.
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                launch()
            self._stream.synchronize()
            # Other threads, such as those of the transfers, may go on using CUDA.
            with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                launch()
        return graph.replay
