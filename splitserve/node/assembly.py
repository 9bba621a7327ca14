"""Puts a node together from its engine, its transports and its state machine."""

import contextlib
import logging
import os
from collections.abc import Iterator
from typing import NamedTuple

import torch

from kv_transfer.channel import NodeChannel
from kv_transfer.data_plane import DataPlane
from kv_transfer.device_pool import DevicePool
from kv_transfer.host_pool import HostPool
from kv_transfer.network import Network
from kv_transfer.pool_memory import PoolMemory
from kv_transfer.protocol.messages import PROTOCOL_VERSION, NodeInfo, Role, TransportChoice
from kv_transfer.protocol.node_machine import NodeMachine
from kv_transfer.transports.shm import host_id
from paged_engine.checkpoint import Checkpoint
from paged_engine.options import EngineOptions
from splitserve.calibration import host_to_itself
from splitserve.engine import Engine
from splitserve.node.addresses import check_advertised
from splitserve.node.loop import NodeLoop

log = logging.getLogger(__name__)


class Node(NamedTuple):
    loop: NodeLoop
    machine: NodeMachine
    engine: Engine
    memory: PoolMemory


@contextlib.contextmanager
def assemble_node(
    channel: NodeChannel,
    role: Role,
    options: EngineOptions,
    name: str | None = None,
    nodes_on_host: int = 1,
    served: dict[str, str] | None = None,
    network: Network | None = None,
    transport: TransportChoice = "auto",
) -> Iterator[Node]:
    """`served` names the model that the coordinator asked for. It joins the node's revision."""
    with contextlib.ExitStack() as stack:
        pools: list[PoolMemory] = []

        def allocate(blocks: int, block_bytes: int, device: torch.device) -> memoryview | torch.Tensor:
            pool = stack.enter_context(contextlib.closing(_new_pool(blocks, block_bytes, device)))
            pools.append(pool)
            return pool.for_runner

        checkpoint = Checkpoint.open(options)
        # Timing itself on all of the host's cores means little while another node is using them.
        with host_to_itself() if options.max_threads else contextlib.nullcontext(lambda: None) as wait:
            engine = Engine(
                checkpoint,
                options,
                log.info,
                role=role,
                allocate=allocate,
                nodes_on_host=nodes_on_host,
                before_timing=wait,
            )
        stack.callback(engine.close)
        (memory,) = pools
        network = network or Network()
        data = stack.enter_context(contextlib.closing(DataPlane(memory, network, transport)))
        if network.advertised_port or network.advertised_host not in (None, network.host):
            check_advertised(data.addresses["zmq"])
        info = NodeInfo(
            name=name,
            role=role,
            pid=os.getpid(),
            host=host_id(),
            addresses=data.addresses,
            revision={"protocol": PROTOCOL_VERSION, **(served or {}), **engine.runner.revision},
            blocks=memory.blocks,
            block_size=options.block_size,
            max_model_len=engine.max_model_len,
            max_num_seqs=options.max_num_seqs,
            max_num_batched_tokens=engine.options.max_num_batched_tokens,
            vocab_size=checkpoint.config.vocab_size,
            block_bytes=memory.block_bytes,
            threads=engine.duty.own_threads,
            max_threads=engine.duty.max_threads,
        )
        machine = NodeMachine(channel.process, info, engine.scheduler, engine.duty, engine.draft_counts)
        yield Node(NodeLoop(machine, engine, channel, data), machine, engine, memory)


def _new_pool(blocks: int, block_bytes: int, device: torch.device) -> HostPool | DevicePool:
    if device.type == "cpu":
        return HostPool(blocks, block_bytes)
    from paged_kernels.gpu.blocks import copy_blocks  # Triton is installed only beside a GPU build of torch

    return DevicePool(blocks, block_bytes, device, lambda *tensors: copy_blocks(*tensors).run())
