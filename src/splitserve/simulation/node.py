"""A node's real state machine, scheduler and policies. Its steps and transfers only take time."""

import copy
import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from splitserve.core.cache.block_pool import BlockPool
from splitserve.core.cost_model import CostModel, Work, cost_at
from splitserve.core.scheduler import Scheduler
from splitserve.core.sequence import Sequence, Token
from splitserve.core.step import Chunk, DraftCounts
from splitserve.decode_node.speculation.speculator import Round, SpeculationLimits, Speculator
from splitserve.engine.role_policy import RolePolicy
from splitserve.kv_transfer.effects import (
    Accepted,
    Arrived,
    Notify,
    TransportCommand,
    TransportEvent,
    Write,
    Written,
)
from splitserve.node.machine import NodeMachine
from splitserve.protocol.messages import PROTOCOL_VERSION, Envelope, Landed, NodeInfo, OpenLink, Role
from splitserve.simulation.clock import Clock
from splitserve.simulation.fast_forward import END, WORD, Skipped, divide, longest_of, skip, steps_alike
from splitserve.simulation.speculation import ChanceDrafter, Speculation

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
    caching: bool = True
    """Without shared prefixes a cache changes nothing, and hashing is most of a simulation's time."""
    strides: bool = True
    speculation: Speculation | None = None


@dataclass(slots=True)
class _Link:
    target: "VirtualNode"
    free_at: float = 0.0


@dataclass(slots=True)
class _Stride:
    chunks: list[Chunk]
    began_at: float
    step_s: float
    steps: int


def _sample(sequences: list[Sequence]) -> list[Token]:
    return [END if s.output_len + 1 == s.params.seed else WORD for s in sequences]


class VirtualNode:
    """Nothing fails in a simulation, so a node with nothing to do sends no heartbeats."""

    def __init__(
        self,
        name: str,
        spec: NodeSpec,
        clock: Clock,
        peers: dict[str, "VirtualNode"],
        send: Callable[[list[Envelope] | Skipped], None],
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
        self._role_policy = RolePolicy(spec.role, copy.deepcopy(spec.costs), spec.block_size)
        pool = BlockPool(spec.blocks, spec.block_size, caching=spec.caching)
        self.scheduler = Scheduler(
            pool, self._role_policy, max_num_seqs=spec.max_num_seqs, max_tokens=spec.max_num_batched_tokens
        )
        self._machine = NodeMachine(name, info, self.scheduler, self._role_policy)
        self.draft_counts = DraftCounts()
        self._speculator: Speculator | None = None
        self._round = Round([])
        if speculation := spec.speculation:
            config, drafter = speculation.config, ChanceDrafter(speculation, self._noise)
            rows = min(config.rows(spec.max_num_seqs), spec.max_num_batched_tokens)
            limits = SpeculationLimits(config.most_tokens, rows, config.adaptive)
            self._speculator = Speculator(
                drafter, self.scheduler, self._role_policy, limits, self.draft_counts
            )
        self._links: dict[int, _Link] = {}
        self._events: list[TransportEvent] = []
        self._envelopes: list[Envelope] = []
        self._awake = False
        self._stride: _Stride | None = None
        self.busy_s = 0.0
        self.steps = 0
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
        elif stride := self._stride:  # it ends with the step under way
            steps = max(math.ceil((self._clock.now - stride.began_at) / stride.step_s), 1)
            if steps < stride.steps:
                self._run(_Stride(stride.chunks, stride.began_at, stride.step_s, steps))

    def _turn(self) -> None:
        machine, now = self._machine, self._clock.now
        while self._events:
            machine.on_event(self._events.pop(0), now)
        while self._envelopes:
            machine.receive(self._envelopes.pop(0), now)
        machine.take_copies()
        chunks = machine.plan(now)
        self._flush()
        if not chunks:
            self._awake = False
            return
        cost, work = cost_at(self._spec.costs, self._role_policy.threads), Work.of(chunks)
        step_s = cost.seconds(work)
        if self._speculator:
            self._round = self._speculator.begin(chunks)
            step_s *= self._round.passes * self._speculator.pass_share
            step_s += cost.seconds(Work.of(chunks + self._round.guesses))
        steps = steps_alike(self.scheduler, chunks, step_s) if self._spec.strides else 1
        step_s += (steps - 1) / 2 * len(chunks) * (cost.pair_s + cost.read_s)  # the contexts grow
        step_s *= self._noise.lognormvariate(0, self._spec.step_noise / math.sqrt(steps))
        self._run(_Stride(chunks, now, step_s, steps))

    def _run(self, stride: _Stride) -> None:
        self._stride = stride
        ends_in_s = stride.began_at + stride.steps * stride.step_s - self._clock.now
        self._clock.after(max(ends_in_s, 0), partial(self._complete, stride))

    def _complete(self, stride: _Stride) -> None:
        if stride is not self._stride:
            return  # it was cut short
        chunks, self._stride = stride.chunks, None
        self.busy_s += stride.steps * stride.step_s
        self.steps += stride.steps
        if self._spec.strides:
            quiet, chunks = divide(chunks, stride.steps)
            self._skip(quiet, stride, stride.steps)
            if before := stride.steps - 1:
                self._skip(chunks, stride, before)
                chunks = [Chunk(sequence, start + before, stop + before) for sequence, start, stop in chunks]
        sampled = _sample([chunk.sequence for chunk in chunks if chunk.samples])
        if self._speculator:
            self._speculator.finish(
                self._round, sampled, lambda rows, _: _sample(rows), self._machine.complete
            )
        else:
            self._machine.complete(chunks, sampled)
        self._flush()
        self._turn()

    def _skip(self, chunks: list[Chunk], stride: _Stride, steps: int) -> None:
        if not chunks:
            return
        skip(self.scheduler, chunks, steps, and_the_next=steps < stride.steps)
        step_s, from_s = stride.step_s, stride.began_at + MESSAGE_S
        longest_s = longest_of(steps, step_s, self._spec.step_noise, self._noise) if steps > 1 else step_s
        attempts = [chunk.sequence.id for chunk in chunks]
        self._send(Skipped(attempts, steps, from_s + step_s, from_s + steps * step_s, longest_s))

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
