"""The real node machine, scheduler and policies, on a fake model and a virtual clock."""

from collections import Counter
from functools import partial
from types import SimpleNamespace

from splitserve.coordinator.membership.revisions import declared_name
from splitserve.core.cache.block_pool import BlockPool
from splitserve.core.cost_model import CostModel, Work
from splitserve.core.scheduler import Scheduler
from splitserve.core.step import DraftCounts
from splitserve.core.stepping import OverlappedStepper, PlainStepper
from splitserve.decode_node.speculation.ngram import NgramDrafter
from splitserve.decode_node.speculation.speculator import SpeculationLimits, Speculator
from splitserve.decode_node.speculation.stepper import SpeculativeStepper
from splitserve.engine.role_policy import RolePolicy
from splitserve.errors import SetupError
from splitserve.kv_transfer.effects import CloseGate, Disconnect, OpenGate
from splitserve.kv_transfer.gates import Gates
from splitserve.node.machine import NodeMachine
from splitserve.protocol.messages import PROTOCOL_VERSION, CloseLink, NodeInfo, OpenLink

from ..fake_model import VOCABULARY, FakeRunner, LateMasks
from .clock import Pipe, Process
from .link import SimulatedLink

BLOCK_SIZE = 2


def weights_of(revision_name):
    """Those of `v2` are 2. A revision with no number has 0."""
    return int(revision_name[1:]) if revision_name[1:].isdigit() else 0


class SimulatedNode(Process):
    def __init__(
        self,
        world,
        number,
        role,
        blocks,
        *,
        step_tokens=4,
        max_num_seqs=8,
        revision=None,
        overlap=False,
        guesses=0,
        caching=True,
        overbooking=1,
        host="host",
        max_threads=1,
        transports=("shm", "ucx", "zmq"),
    ):
        """`overbooking` overstates the pool to the coordinator, so that the node must settle who gets it."""
        super().__init__(world.clock)
        self.world = world
        self.name = f"process-{number}"
        self.settings = {"role": role, "blocks": blocks, "step_tokens": step_tokens, "overlap": overlap}
        self.settings |= {
            "guesses": guesses,
            "caching": caching,
            "overbooking": overbooking,
            "host": host,
            "max_threads": max_threads,
            "transports": transports,
            "revision": revision,
        }
        self.info = NodeInfo(
            name=None,
            role=role,
            pid=number,
            host=host,
            addresses=dict.fromkeys(transports, self.name),
            revision={"protocol": PROTOCOL_VERSION, "weights": "w"} | (revision or {}),
            blocks=blocks * overbooking,
            block_size=BLOCK_SIZE,
            max_model_len=blocks * BLOCK_SIZE,
            max_num_seqs=max_num_seqs,
            max_num_batched_tokens=step_tokens,
            vocab_size=VOCABULARY,
            max_threads=max_threads,
        )
        costs = {count: CostModel(0.01 / count, 0.002 / count, 1e-5) for count in (1, max_threads)}
        self.role_policy = RolePolicy(role, costs, BLOCK_SIZE)
        self.cost = costs[1]
        self.pool = BlockPool(blocks, BLOCK_SIZE, caching=caching)
        self.masks = LateMasks(world.random)
        self.scheduler = Scheduler(
            self.pool,
            self.role_policy,
            max_num_seqs=max_num_seqs,
            max_tokens=step_tokens,
            readiness=self.masks,
        )
        self.machine = NodeMachine(self.name, self.info, self.scheduler, self.role_policy)
        self.runner = FakeRunner(
            blocks, BLOCK_SIZE, weights_of(declared_name(self.info.revision)), self.masks
        )
        self.stepper = (
            OverlappedStepper(self.runner, self.scheduler) if overlap else PlainStepper(self.runner)
        )
        self.draft_counts = DraftCounts()
        if guesses:
            limits = SpeculationLimits(guesses, step_tokens, adaptive=False)
            timing = SimpleNamespace(cost=self.cost, observe=lambda *_: None)
            speculator = Speculator(NgramDrafter(1, 3), self.scheduler, timing, limits, self.draft_counts)
            self.stepper = SpeculativeStepper(speculator, self.runner, timing, lambda: 0)
        self.gates = Gates()
        self.links = {}
        self.uplink = Pipe(world.clock.after, world.delay)
        self.downlink = Pipe(world.clock.after, world.delay)
        self.cut_off = False
        self.refusal = None
        self._events, self._envelopes = [], []
        self._busy = self._signalled = False
        self._pulse_at = None
        self._wake()

    def post(self, event):
        self._events.append(event)
        self._wake()

    def deliver(self, envelope):
        self._envelopes.append(envelope)
        self._wake()

    def drain(self):
        """As SIGTERM does: between two steps."""
        self._signalled = True
        self._wake()

    def kill(self):
        self.alive = self.frozen = False
        for link in self.links.values():
            link.end("killed")

    def written_by_peer(self, attempt, block, data):
        receiver = self.machine._receiver
        holder = receiver._transfers.get(attempt) or receiver._quarantines.get(attempt)
        assert not self.alive or (holder and block in holder.blocks), (
            f"block {block} was reused under a write"
        )
        self.runner.pool[block] = data

    def audit(self):
        """Every reference to a block belongs to a sequence, a step in flight, a transfer or a quarantine."""
        receiver, sender = self.machine._receiver, self.machine._sender
        holders = [sequence.block_table for sequence in self.scheduler.sequences]
        holders += [t.blocks or [] for t in (*receiver._transfers.values(), *receiver._quarantines.values())]
        holders += [write for link in sender._links.values() for write in link.writes]
        holders += [table for step in self.scheduler._in_flight for table in step]
        held = Counter(block for blocks in holders for block in blocks)
        assert held == {block: count for block, count in enumerate(self.pool._references) if count}
        assert len(held) + self.pool.available == self.pool.total

    @property
    def clean(self):
        return not self.scheduler.sequences and self.pool.available == self.pool.total

    def _wake(self):
        if not self._busy:
            self._busy = True
            self.after(0, self._turn)

    def _turn(self):
        machine, now = self.machine, self.clock.now
        events, envelopes, self._events, self._envelopes = self._events, self._envelopes, [], []
        for event in events:
            machine.on_event(event, now)
        try:
            for envelope in envelopes:
                machine.receive(envelope, now)
        except SetupError as error:
            self.refusal = str(error)
            self.world.on_exit(self)
            return
        if self._signalled:
            machine.drain()
        self.stepper.copy_blocks(machine.take_copies())
        chunks = machine.plan(now)
        self._flush()
        if events or envelopes:
            self.audit()
        if machine.left_because:
            self.world.on_exit(self)
        elif chunks or self.stepper.in_flight:
            self.after(self.role_policy.cost.seconds(Work.of(chunks)), partial(self._complete, chunks))
        else:
            self._busy = False
            if self._pulse_at != machine.next_pulse_at:
                self._pulse_at = machine.next_pulse_at
                self.after(self._pulse_at - now + 1e-6, self._wake)

    def _complete(self, chunks):
        if self.world.is_poison(chunks):
            self.world.on_exit(self)
            return
        self.stepper.advance(chunks, self.machine.complete)
        self._flush()
        self._turn()

    def _flush(self):
        commands, envelopes = self.machine.flush()
        for command in commands:
            match command:
                case OpenLink():
                    target = self.world.processes[command.address]
                    link = SimulatedLink(self.world, command, self, target)
                    self.links[link.id] = self.world.links[link.id] = link
                case CloseLink():
                    self.links[command.link].close()
                case OpenGate():
                    self.gates.open(command)
                case CloseGate():
                    self.gates.close(command.attempt)
                case Disconnect():
                    self.world.links[command.link].disconnect()
                case _:
                    self.links[command.link].execute(command)
        for envelope in envelopes:
            self.world.to_coordinator(self, envelope)
