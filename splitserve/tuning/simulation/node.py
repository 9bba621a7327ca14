"""A node's real state machine, scheduler and policies. Its steps and transfers only take time."""

import copy
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from kv_transfer.protocol.effects import (
    Accepted,
    Arrived,
    Notify,
    TransportCommand,
    TransportEvent,
    Write,
    Written,
)
from kv_transfer.protocol.messages import PROTOCOL_VERSION, Envelope, Landed, NodeInfo, OpenLink, Role
from kv_transfer.protocol.node_machine import NodeMachine
from paged_engine.core.block_pool import BlockPool
from paged_engine.core.cost_model import CostModel, Work, cost_at
from paged_engine.core.scheduler import Scheduler
from paged_engine.core.sequence import Token
from paged_engine.core.step import Chunk
from splitserve.duty import Duty
from splitserve.tuning.simulation.clock import Clock

WORD, END = Token(1), Token(0)
"""The model writes the first until an output is as long as its seed, and then the second."""

MESSAGE_S = 0.0003


@dataclass(frozen=True)
class NodeSpec:
    role: Role
    costs: dict[int, CostModel]
    """By thread count. With more than one, it shares the cores of its host."""
    blocks: int
    block_bytes: int
    gigabytes_per_s: float
    """Of the links that leave it."""
    block_size: int = 16
    max_num_seqs: int = 256
    max_num_batched_tokens: int = 512
    host: str = "host"
    step_noise: float = 0.0
    """The standard deviation of the logarithm of a step's time."""


@dataclass(slots=True)
class _Link:
    target: "VirtualNode"
    free_at: float = 0.0


class VirtualNode:
    def __init__(
        self,
        name: str,
        spec: NodeSpec,
        clock: Clock,
        peers: dict[str, "VirtualNode"],
        send: Callable[[list[Envelope]], None],
    ) -> None:
        self._spec = spec
        self._clock = clock
        self._peers = peers
        self._send = send
        self._noise = random.Random(name)
        info = NodeInfo(
            name=name,
            role=spec.role,
            pid=0,
            host=spec.host,
            addresses={"shm": name, "ucx": name, "zmq": name},
            revision={"protocol": PROTOCOL_VERSION},
            blocks=spec.blocks,
            block_size=spec.block_size,
            max_model_len=spec.blocks * spec.block_size,
            max_num_seqs=spec.max_num_seqs,
            max_num_batched_tokens=spec.max_num_batched_tokens,
            block_bytes=spec.block_bytes,
            threads=min(spec.costs),
            max_threads=max(spec.costs),
        )
        self._duty = Duty(spec.role, copy.deepcopy(spec.costs), spec.block_size)
        pool = BlockPool(spec.blocks, spec.block_size)
        self.scheduler = Scheduler(
            pool, self._duty, max_num_seqs=spec.max_num_seqs, max_tokens=spec.max_num_batched_tokens
        )
        self._machine = NodeMachine(name, info, self.scheduler, self._duty)
        self._links: dict[int, _Link] = {}
        self._events: list[TransportEvent] = []
        self._envelopes: list[Envelope] = []
        self._awake = False
        self._pulse_at = -1.0
        self._wake()

    def deliver(self, envelope: Envelope) -> None:
        self._envelopes.append(envelope)
        self._wake()

    def post(self, event: TransportEvent) -> None:
        self._events.append(event)
        self._wake()

    def _wake(self) -> None:
        if not self._awake:
            self._awake = True
            self._clock.after(0, self._turn)

    def _turn(self) -> None:
        machine, now = self._machine, self._clock.now
        while self._events:
            machine.on_event(self._events.pop(0), now)
        while self._envelopes:
            machine.receive(self._envelopes.pop(0), now)
        machine.take_copies()
        chunks = machine.plan(now)
        self._flush()
        if chunks:
            step_s = cost_at(self._spec.costs, self._duty.threads).seconds(Work.of(chunks))
            self._clock.after(
                step_s * self._noise.lognormvariate(0, self._spec.step_noise), partial(self._complete, chunks)
            )
            return
        self._awake = False
        if self._pulse_at != machine.next_pulse_at:
            self._pulse_at = machine.next_pulse_at
            self._clock.after(self._pulse_at - now + 1e-6, self._wake)

    def _complete(self, chunks: list[Chunk]) -> None:
        sequences = (chunk.sequence for chunk in chunks if chunk.samples)
        self._machine.complete(
            chunks, [END if s.output_len + 1 == s.params.seed else WORD for s in sequences]
        )
        self._flush()
        self._turn()

    def _flush(self) -> None:
        commands, envelopes = self._machine.flush()
        for command in commands:
            self._execute(command)
        if envelopes:
            self._send(envelopes)

    def _execute(self, command: TransportCommand) -> None:
        spec = self._spec
        match command:
            case OpenLink():
                self._links[command.link] = _Link(self._peers[command.address])
                self._carry(command.link, 0, Accepted(command.link, spec.gigabytes_per_s, one_sided=True))
            case Write():
                landed = Landed(command.attempt, command.start, command.start + len(command.sources))
                copy_s = len(command.sources) * spec.block_bytes / spec.gigabytes_per_s / 1e9
                done_in_s = self._carry(command.link, copy_s, Arrived(command.link, landed))
                self._clock.after(done_in_s, partial(self.post, Written(command.link)))
            case Notify():
                self._carry(command.link, 0, Arrived(command.link, command.notice))

    def _carry(self, link_id: int, seconds: float, event: TransportEvent) -> float:
        """Behind all that the link was given before. Returns how long until it has left."""
        link, now = self._links[link_id], self._clock.now
        link.free_at = max(link.free_at, now) + seconds + 1e-6
        self._clock.after(link.free_at - now + MESSAGE_S, partial(link.target.post, event))
        return link.free_at - now
