"""A GPU pool's own paths. CUDA IPC needs two processes, so `test_triton_nodes.py` covers that."""

import pytest
import torch

from splitserve.kernels.gpu.blocks import copy_blocks
from splitserve.kv_transfer.device_pool import DevicePool, PeerDevicePool

BLOCK_BYTES = 4096


def new_pool(device):
    pool = DevicePool(8, BLOCK_BYTES, torch.device(device), lambda *tensors: copy_blocks(*tensors).run())
    pool.rows.random_(0, 256)
    if pool.rows.is_cuda:
        torch.cuda.synchronize(device)
    return pool


def test_blocks_cross_through_host_memory(device):
    sender, receiver = new_pool(device), new_pool(device)
    expected = receiver.rows.clone()
    expected[[7, 0, 1]] = sender.rows[[2, 5, 3]]
    for data, block in zip(sender.outgoing([2, 5, 3]), [7, 0, 1], strict=True):
        with receiver.incoming(block) as row:
            row[:] = data
    assert torch.equal(receiver.rows, expected)


def check_peer_copy(source_device, target_device):
    sender, receiver = new_pool(source_device), new_pool(target_device)
    expected = receiver.rows.cpu().clone()
    expected[[7, 0, 1]] = sender.rows[[2, 4, 5]].cpu()
    PeerDevicePool(sender, receiver.rows).copy([2, 4, 5], [7, 0, 1])
    assert torch.equal(receiver.rows.cpu(), expected)


def test_blocks_cross_within_a_device(device):
    check_peer_copy(device, device)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_blocks_cross_between_two_cards():
    check_peer_copy("cuda:0", "cuda:1")
