"""Captured programs, and the threads that run them."""

import threading

import pytest
import torch

from splitserve.kernels.cpu.backend import CpuKernels
from splitserve.kernels.formats.unquantized import Unquantized
from splitserve.kernels.interface import Batch, StepShape


def helper_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("kernels-")}


def capture(kernels, forward):
    replay = kernels.capture(forward, Batch.allocate(20, 1, 1))
    return lambda: replay(StepShape(20, 1, 1, 20, 20))


@pytest.mark.parametrize("threads", [1, 2, 9])
def test_every_task_runs_once_and_in_order_with_the_rows_of_each_replay(threads):
    kernels = CpuKernels(threads)
    width = 100
    # A rotation of the columns makes every task depend on another task of the operation before.
    rotate = kernels.pack(Unquantized(torch.eye(width).roll(37, 0).bfloat16()))
    start = torch.arange(20.0 * width).view(20, width)
    a, b, total = start.clone(), torch.zeros(20, width), torch.zeros(20, width)
    rows, no_rows = torch.zeros(1, dtype=torch.int32), torch.zeros(1, dtype=torch.int32)

    def forward():
        for _ in range(10):
            kernels.linear(a, rotate, b, rows)
            kernels.linear(a, rotate, total, no_rows, add=True)
            kernels.linear(b, rotate, a, rows)
        kernels.linear(a, rotate, total, rows, add=True)

    replay = capture(kernels, forward)
    for step in range(500):
        live = rows[0] = step % 21
        a.copy_(start)
        total.zero_()
        replay()
        assert torch.equal(total[:live], start[:live].roll(21 * 37, 1))
        assert not total[live:].any()
    kernels.close()


def test_closing_stops_the_threads_and_refuses_more_work():
    before = helper_threads()
    kernels = CpuKernels(4)
    matrix, rows = kernels.pack(Unquantized(torch.eye(16).bfloat16())), torch.ones(1, dtype=torch.int32)
    x, out = torch.ones(20, 16), torch.zeros(20, 16)
    replay = capture(kernels, lambda: kernels.linear(x, matrix, out, rows))
    replay()
    assert len(helper_threads() - before) == 3
    kernels.close()
    kernels.close()
    assert helper_threads() <= before
    with pytest.raises(RuntimeError, match="closed"):
        replay()
