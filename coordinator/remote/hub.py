"""The coordinator's end: it serves any number of API processes."""

import asyncio
import logging
import socket
from typing import Any, NamedTuple

import msgpack

from splitserve.coordinator.backend import ServingError
from splitserve.coordinator.remote.failures import as_message
from splitserve.coordinator.remote.messages import (
    Admitted,
    Answer,
    Broken,
    Cancel,
    Describe,
    DrainNode,
    FromApi,
    Hello,
    Operation,
    Reassigned,
    ResetCache,
    Resume,
    Scrape,
    SetRole,
    SetWeights,
    State,
    Submit,
    ToApi,
    Tokens,
)
from splitserve.coordinator.remote.wire import Wire, wire_codec
from splitserve.coordinator.service import CoordinatorService
from splitserve.core.sequence import Token
from splitserve.protocol.messages import Share, Unshare
from splitserve.protocol.shared_params import ParamsReceiver

log = logging.getLogger(__name__)

REJOIN_S = 2.0
"""How long a new coordinator that has a node waits for the others, so that one does not get everything."""

FIRST_NODE_S = 10.0
"""How long it waits for any."""

PIECE_BYTES = 1 << 18
MOST_ROWS = 4096
"""Of one message. A turn may have more than the codec would take at once."""


class _Peer:
    def __init__(self, wire: Wire, expected_nodes: int) -> None:
        self.wire = wire
        self.expected_nodes = expected_nodes
        self.state: State | None = None
        """The last that it was told."""
        self.requests: dict[int, int] = {}
        """By stream."""
        self.shared = ParamsReceiver()
        self.rows: list[tuple[int, Token, int]] = []

    def send(self, message: ToApi) -> None:
        self.flush()
        self.wire.send(message)

    def flush(self) -> None:
        rows, self.rows = self.rows, []
        for start in range(0, len(rows), MOST_ROWS):
            self.wire.send(Tokens(rows[start : start + MOST_ROWS]))


class _Outlet(NamedTuple):
    """The `Sink` of one stream."""

    peer: _Peer
    stream: int

    def put(self, token: Token, cached_tokens: int) -> None:
        self.peer.rows.append((self.stream, token, cached_tokens))
        if token.finish_reason:
            del self.peer.requests[self.stream]

    def reassign(self, revision: str) -> None:
        self.peer.send(Reassigned(self.stream, revision))

    def fail(self, error: ServingError) -> None:
        del self.peer.requests[self.stream]
        self.peer.send(Broken(self.stream, str(error)))


class Hub:
    def __init__(self, service: CoordinatorService) -> None:
        self._service = service
        self._loop = asyncio.get_running_loop()
        self._began = self._loop.time()
        self._first_node_at: float | None = None
        self._codec = wire_codec()
        self._peers: dict[Wire, _Peer] = {}
        self._operations: set[asyncio.Task[None]] = set()
        service.attach(self)

    async def run(self, listener: socket.socket) -> None:
        """Serve until cancelled."""
        server = await self._loop.create_unix_server(
            lambda: Wire(self._codec, self._on_message, self._on_lost), sock=listener
        )
        try:
            await self._loop.create_future()
        finally:
            server.close()
            for wire in list(self._peers):
                wire.abort()

    def describe(self) -> list[dict[str, int]]:
        return [{"pid": wire.peer_pid, "sequences": len(peer.requests)} for wire, peer in self._peers.items()]

    def flush(self) -> None:
        service = self._service
        state = State(service.ready, service.max_model_len, service.ready_nodes)
        if state.ready and self._first_node_at is None:
            self._first_node_at = self._loop.time()
        for peer in list(self._peers.values()):
            if peer.state != state and (peer.state or self._has_recovered(peer)):
                peer.state = state
                peer.send(state)
            peer.flush()
            if peer.wire.backed_up:  # when it wakes, it resumes its sequences from what it has
                log.warning("API process %d has stopped reading", peer.wire.peer_pid)
                peer.wire.abort()

    def _has_recovered(self, peer: _Peer) -> bool:
        now = self._loop.time()
        if not peer.expected_nodes or self._service.has_formed(peer.expected_nodes):
            return True
        if self._first_node_at is None:
            return now > self._began + FIRST_NODE_S
        return now > self._first_node_at + REJOIN_S

    def _on_message(self, wire: Wire, message: FromApi) -> None:
        peer = self._peers.get(wire)
        if peer is None and isinstance(message, Hello):
            self._peers[wire] = _Peer(wire, message.nodes)
            self.flush()
        elif peer and isinstance(message, Share | Unshare):
            peer.shared.receive(message)
        elif peer and isinstance(message, Submit):
            self._submit(peer, message)
        elif peer and isinstance(message, Resume):
            self._resume(peer, message)
        elif peer and isinstance(message, Cancel):
            if (request := peer.requests.pop(message.stream, None)) is not None:
                self._service.cancel(request, message.finished)
        elif peer and isinstance(message, Operation):
            task = self._loop.create_task(self._operate(peer, message))
            self._operations.add(task)
            task.add_done_callback(self._operations.discard)
        else:
            log.warning("hung up on pid %d, for a %s out of turn", wire.peer_pid, type(message).__name__)
            wire.abort()

    def _on_lost(self, wire: Wire) -> None:
        if peer := self._peers.pop(wire, None):
            if peer.requests:
                log.warning("API process %d is gone, with %d sequences", wire.peer_pid, len(peer.requests))
            for request in peer.requests.values():
                self._service.cancel(request, False)

    def _submit(self, peer: _Peer, message: Submit) -> None:
        try:
            message = peer.shared.restore(message)
            params = message.params if message.scoring else self._service.seeded(message.params)
            requests, revision, room = self._service.admit(
                message.prompt, params, message.terms, scoring=message.scoring
            )
        except Exception as error:
            peer.send(as_message(message.call, error))
            return
        self._follow(peer, dict(enumerate(requests, message.call)))
        peer.send(Admitted(message.call, params.seed, revision, room))

    def _resume(self, peer: _Peer, message: Resume) -> None:
        streams = [message.call + each.choice for each in message.request.sequences]
        try:
            requests = self._service.resume(peer.shared.restore(message.request))
        except Exception as error:  # raised here, it would end the connection and every other stream on it
            reason = as_message(message.call, error).message
            for stream in streams:
                peer.send(Broken(stream, reason))
            return
        self._follow(peer, dict(zip(streams, requests, strict=True)))

    def _follow(self, peer: _Peer, requests: dict[int, int]) -> None:
        peer.requests |= requests
        for stream, request in requests.items():
            self._service.follow(request, _Outlet(peer, stream))

    async def _operate(self, peer: _Peer, operation: Operation) -> None:
        try:
            result: bytes = msgpack.packb(await self._result_of(operation))
        except Exception as error:
            peer.send(as_message(operation.call, error))
            return
        for start in range(0, len(result), PIECE_BYTES):
            await peer.wire.drained()
            stop = start + PIECE_BYTES
            peer.send(Answer(operation.call, result[start:stop], last=stop >= len(result)))

    async def _result_of(self, operation: Operation) -> Any:
        service = self._service
        match operation:
            case Describe():
                return await service.describe()
            case Scrape():
                return await service.metrics(operation.model_name)
            case ResetCache():
                await service.reset_prefix_cache()
            case DrainNode():
                return await service.drain(operation.node_id, force=operation.force)
            case SetRole():
                await service.set_role(operation.node_id, operation.role)
            case SetWeights():
                await service.set_weights(operation.by_name)
        return None
