"""Drives the coordinator's decisions from an event loop, and is the API's `Backend`."""

import asyncio
import math
import os
import random
import time
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple, Protocol

from splitserve.coordinator.awake_clock import AwakeClock
from splitserve.coordinator.backend import Generation, ServingError, UnavailableError
from splitserve.coordinator.cluster import Cluster
from splitserve.coordinator.metrics.description import describe_cluster
from splitserve.coordinator.metrics.watcher import Watcher
from splitserve.coordinator.requests.resumption import Resumption
from splitserve.coordinator.requests.terms import Terms
from splitserve.coordinator.requests.token_stream import TokenStream
from splitserve.coordinator.settings import ClusterOptions
from splitserve.core.sampling_params import SamplingParams
from splitserve.core.sequence import Token
from splitserve.protocol.channel import CoordinatorChannel
from splitserve.protocol.messages import NodeInfo, Role
from splitserve.protocol.session import HEARTBEAT_S

_RECEIVING_S = 0.01
"""Then a turn passes on the tokens that it has, however many more are waiting."""

_PROBES = 3
_PROBE_EVERY_S = 0.01
"""ZeroMQ reports that a connection has ended a moment before a send to it fails."""


class Accepted(NamedTuple):
    requests: list[int]
    """The ids of the sequences, which the caller must `follow` at once."""
    revision: str
    room: int | None
    """What their lengths were lowered to fit."""


class Sink(Protocol):
    """Where a sequence's tokens go."""

    def put(self, token: Token, cached_tokens: int) -> None: ...

    def reassign(self, revision: str) -> None: ...

    def fail(self, error: ServingError) -> None: ...


class ApiProcesses(Protocol):
    def flush(self) -> None:
        """Called at the end of each turn."""

    def describe(self) -> list[dict[str, int]]:
        """The `api_servers` of `GET /cluster`."""


class CoordinatorService:
    def __init__(
        self,
        cluster: Cluster,
        channel: CoordinatorChannel,
        options: ClusterOptions,
        *,
        max_model_len: int,
        min_nodes: int,
        on_silent_node: Callable[[NodeInfo], None],
    ) -> None:
        self._cluster = cluster
        self._channel = channel
        self._max_model_len = max_model_len
        self._min_nodes = min_nodes
        self._on_silent_node = on_silent_node
        self._seeds = random.Random(options.seed)
        self._watcher = Watcher(options)
        self._sinks: dict[int, Sink] = {}
        self._api_processes: ApiProcesses | None = None
        self._loop = asyncio.get_running_loop()
        self._clock = AwakeClock(longest_gap_s=2 * HEARTBEAT_S)
        self._probes_left = 0
        self._turn_scheduled = False
        self._running = False
        self.started = asyncio.Event()
        """Set once `min_nodes` nodes are ready and linked."""

    @property
    def ready(self) -> bool:
        return self.started.is_set() and any(m.ready for m in self._cluster.registry.members.values())

    @property
    def max_model_len(self) -> int:
        return min(self._max_model_len, self._cluster.fleets.longest_request() or self._max_model_len)

    @property
    def ready_nodes(self) -> int:
        return len(self._cluster.registry.ready())

    @property
    def busy(self) -> bool:
        return bool(self._sinks)

    def has_formed(self, nodes: int) -> bool:
        return self.started.is_set() and self._cluster.has_formed(nodes)

    def attach(self, api_processes: ApiProcesses) -> None:
        self._api_processes = api_processes

    async def submit(self, prompt: list[int], params: SamplingParams, terms: Terms) -> list[Generation]:
        return self._open_streams(self.admit(prompt, self.seeded(params), terms, scoring=False))

    async def score(self, prompt: list[int], params: SamplingParams, terms: Terms) -> Generation:
        return self._open_streams(self.admit(prompt, params, terms, scoring=True))[0]

    def seeded(self, params: SamplingParams) -> SamplingParams:
        if params.seed is not None:
            return params
        return params.model_copy(update={"seed": self._seeds.getrandbits(63)})

    def admit(self, prompt: list[int], params: SamplingParams, terms: Terms, *, scoring: bool) -> Accepted:
        """Raises `ServingError`."""
        if not self.ready:
            raise UnavailableError("No node is ready to serve. Try again shortly.")
        fleets, now = self._cluster.fleets, self._clock.now()
        revision = fleets.choose(terms.revision, max(terms.longest_prompt, len(prompt)))
        room = fleets.room(revision, len(prompt))
        if scoring:
            return Accepted([self._cluster.score(prompt, params, terms, now, revision)], revision, None)
        params = params.within(room) if room else params
        return Accepted(self._cluster.submit(prompt, params, terms, now, revision), revision, room)

    def resume(self, resumption: Resumption) -> list[int]:
        """The ids of its sequences, likewise. Nothing is refused."""
        return self._cluster.resume(resumption, self._clock.now())

    def follow(self, request: int, sink: Sink) -> None:
        self._sinks[request] = sink
        self._schedule_turn()

    def cancel(self, request: int, finished: bool) -> None:
        if self._sinks.pop(request, None):
            self._cluster.cancel(request, "stop" if finished else "abort", self._clock.now())
            self._schedule_turn()

    async def reset_prefix_cache(self) -> None:
        self._cluster.forget_caches()
        self._schedule_turn()

    async def describe(self) -> dict[str, Any]:
        now = self._clock.now()
        self._observe(now)  # a refusal brings no turn
        processes = {
            "control_address": self._channel.address,
            "coordinator_pid": os.getpid(),
            "api_servers": self._api_processes.describe() if self._api_processes else [],
        }
        return self._watcher.annotate(describe_cluster(self._cluster) | processes, now)

    async def metrics(self, model_name: str) -> bytes:
        self._watcher.count_nodes(self._cluster.registry.members.values())
        return self._watcher.metrics(model_name, await self.describe())

    async def drain(self, node_id: str, *, force: bool) -> int:
        pids = {member.id: member.info.pid for member in self._cluster.registry.members.values()}
        self._cluster.drain(node_id, self._clock.now(), force=force)
        self._schedule_turn()
        return pids[node_id]

    async def set_role(self, node_id: str, role: Role | Literal["auto"]) -> None:
        self._cluster.set_role(node_id, role, self._clock.now())
        self._schedule_turn()

    async def set_weights(self, by_name: dict[str, float]) -> None:
        self._cluster.set_weights(by_name)
        self._schedule_turn()

    async def run(self) -> None:
        """Serve the nodes until cancelled."""
        messages, connections = self._channel.descriptors
        self._loop.add_reader(messages, self._turn)
        self._loop.add_reader(connections, self._check_connections)
        self._running = True
        try:
            while True:
                self._check_connections()
                self._turn()
                self._watcher.count_nodes(self._cluster.registry.members.values())
                self._cluster.tick(self._clock.now())
                self._turn()
                await asyncio.sleep(HEARTBEAT_S)
        finally:
            self._running = False
            self._loop.remove_reader(messages)
            self._loop.remove_reader(connections)

    def _open_streams(self, accepted: Accepted) -> list[Generation]:
        streams = {
            id_: TokenStream(partial(self.cancel, id_), accepted.revision) for id_ in accepted.requests
        }
        for request, stream in streams.items():
            self.follow(request, stream)
        return list(streams.values())

    def _check_connections(self) -> None:
        if self._channel.lost_a_connection():
            if not self._probes_left:
                self._loop.call_soon(self._probe)
            self._probes_left = _PROBES

    def _probe(self) -> None:
        self._probes_left -= 1
        self._cluster.probe()
        self._turn()
        if self._probes_left:
            self._loop.call_later(_PROBE_EVERY_S, self._probe)

    def _schedule_turn(self) -> None:
        if not self._turn_scheduled:
            self._turn_scheduled = True
            self._loop.call_soon(self._turn)

    def _turn(self) -> None:
        """Take what the nodes sent, decide, and act."""
        self._turn_scheduled = False
        if not self._running:
            return
        cluster, now = self._cluster, self._clock.now()
        self._receive(now, _RECEIVING_S)
        more = cluster.dispatch(now)
        self._send(now)
        self._deliver()
        self._observe(now)
        if not self.started.is_set() and cluster.has_formed(self._min_nodes):
            self.started.set()
        if self._api_processes:
            self._api_processes.flush()
        # ZeroMQ signals its descriptor only on a change, and a send can swallow that signal.
        if more or self._channel.readable:
            self._schedule_turn()

    def _receive(self, now: float, within_s: float = math.inf) -> None:
        until = time.monotonic() + within_s
        for envelope in self._channel.receive():
            self._cluster.receive(envelope, now)
            if time.monotonic() > until:
                break

    def _send(self, now: float) -> None:
        if unreachable := self._send_all():
            self._receive(now)  # a node that said `Leave` before it went has not crashed
            self._schedule_turn()
        while unreachable:
            for incarnation in unreachable:
                self._cluster.on_unreachable(incarnation, now)
            unreachable = self._send_all()

    def _send_all(self) -> list[str]:
        """Returns the receivers that could not be reached."""
        effects = self._cluster.effects
        envelopes, effects.envelopes = effects.envelopes, []
        return [envelope.receiver for envelope in envelopes if not self._channel.send(envelope)]

    def _deliver(self) -> None:
        effects, sinks = self._cluster.effects, self._sinks
        for request, revision in effects.reassignments:
            if sink := sinks.get(request):
                sink.reassign(revision)
        for request, token, cached_tokens in effects.deliveries:
            if sink := sinks.pop(request, None) if token.finish_reason else sinks.get(request):
                sink.put(token, cached_tokens)
        for request, reason in effects.failures:
            if sink := sinks.pop(request, None):
                sink.fail(UnavailableError(reason))
        for node in effects.silent_nodes:
            self._on_silent_node(node)
        effects.deliveries, effects.failures, effects.silent_nodes, effects.reassignments = [], [], [], []

    def _observe(self, now: float) -> None:
        effects = self._cluster.effects
        self._watcher.observe(effects.observations, effects.gaps_s, now)
        effects.observations, effects.gaps_s = [], []
