"""A node with the real protocol, scheduler, loop and sockets, around any runner."""

import contextlib
import os

from splitserve.core.cache.block_pool import BlockPool
from splitserve.core.cost_model import CostModel
from splitserve.core.stepping import PlainStepper
from splitserve.kv_transfer.data_plane import DataPlane
from splitserve.kv_transfer.host_pool import HostPool
from splitserve.node.builder import build_machine
from splitserve.node.loop import NodeLoop
from splitserve.protocol.channel import NodeChannel
from splitserve.protocol.network import Network
from splitserve.role_policy import RoleScheduler

BLOCK_SIZE = 16


@contextlib.contextmanager
def fake_node(address, role, runner, blocks, *, step_s=1e-3, transport="auto", revision=None, **limits):
    """Yields the loop, not yet running, and the machine. `limits` are the scheduler's."""
    with (
        contextlib.closing(NodeChannel(address)) as channel,
        contextlib.closing(HostPool(blocks, 64)) as memory,
        contextlib.closing(DataPlane(memory, Network(), transport)) as data,
    ):
        costs = {1: CostModel(step_s, 1e-9, 1e-12)}
        machine = build_machine(
            channel.process,
            RoleScheduler(role, costs, BlockPool(blocks, BLOCK_SIZE), **limits),
            pid=os.getpid(),
            host="fake",
            addresses=data.addresses,
            revision=revision or {},
            max_model_len=1024,
        )
        yield NodeLoop(machine, PlainStepper(runner), channel, data), machine
