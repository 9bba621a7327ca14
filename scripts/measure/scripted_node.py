"""A node with the real protocol, scheduler and sockets, whose model only takes time."""

import os
import time

from splitserve.core.cache.block_pool import BlockPool
from splitserve.core.cost_model import CostModel
from splitserve.core.scheduler import Scheduler
from splitserve.core.sequence import Token
from splitserve.core.step import Chunk
from splitserve.core.stepping import PlainStepper
from splitserve.engine.role_policy import RolePolicy
from splitserve.kv_transfer.data_plane import DataPlane
from splitserve.kv_transfer.host_pool import HostPool
from splitserve.models.checkpoint.checkpoint import Checkpoint
from splitserve.node.loop import NodeLoop
from splitserve.node.machine import NodeMachine
from splitserve.options import EngineOptions
from splitserve.process.offer import offered_options, served_revision
from splitserve.protocol.channel import NodeChannel
from splitserve.protocol.messages import PROTOCOL_VERSION, NodeInfo, Role
from splitserve.protocol.network import Network

MOST_SEQUENCES = 512
_BLOCKS, _BLOCK_SIZE, _STEP_TOKENS = 32768, 16, 4096


def revision_of(model: str) -> dict[str, str]:
    """What a coordinator of this model asks of its nodes."""
    options = EngineOptions(**offered_options(EngineOptions(model=model)))
    tokenizer = Checkpoint.open(options, weights=False).tokenizer_fingerprint
    return served_revision(options) | {"protocol": PROTOCOL_VERSION, "tokenizer": tokenizer}


def scripted_token(seed: int, position: int) -> int:
    """No two of the first 40,000 seeds begin alike, so a token in the wrong stream or place shows."""
    return 40 + (seed + position * (seed // 200 + 1)) % 200


class _Runner:
    def __init__(self, step_s: float) -> None:
        self._step_s = step_s
        self._last_step_at = 0.0

    def run(self, chunks: list[Chunk]) -> list[Token]:
        time.sleep(max(self._last_step_at + self._step_s - time.perf_counter(), 0))
        self._last_step_at = time.perf_counter()
        sequences = (chunk.sequence for chunk in chunks if chunk.samples)
        return [Token(scripted_token(each.params.seed, each.output_len)) for each in sequences]


def run_scripted_node(role: Role, coordinator: str, revision: dict[str, str], step_s: float) -> None:
    channel, memory = NodeChannel(coordinator), HostPool(_BLOCKS, 64)
    data = DataPlane(memory, Network())
    info = NodeInfo(
        name=None,
        role=role,
        pid=os.getpid(),
        host="scripted",
        addresses=data.addresses,
        revision=revision,
        blocks=_BLOCKS,
        block_size=_BLOCK_SIZE,
        max_model_len=1024,
        max_num_seqs=MOST_SEQUENCES,
        max_num_batched_tokens=_STEP_TOKENS,
    )
    role_policy = RolePolicy(role, {1: CostModel(step_s, 1e-9, 1e-12)}, _BLOCK_SIZE)
    pool = BlockPool(_BLOCKS, _BLOCK_SIZE)
    scheduler = Scheduler(pool, role_policy, max_num_seqs=MOST_SEQUENCES, max_tokens=_STEP_TOKENS)
    machine = NodeMachine(channel.process, info, scheduler, role_policy)
    NodeLoop(machine, PlainStepper(_Runner(step_s)), channel, data).run()
