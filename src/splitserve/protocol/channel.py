"""The control channel: envelopes between nodes and the coordinator, over ZeroMQ.

No send ever blocks. A message that does not fit is dropped, and its session notices the gap.
"""

import logging
import secrets
import socket
import time
from collections.abc import Iterator

import zmq

from splitserve.errors import SetupError
from splitserve.protocol import zmq_sockets
from splitserve.protocol.cluster_key import Curve, key_needed
from splitserve.protocol.codec import LONGEST_MESSAGE_BYTES, EnvelopeCodec, MalformedMessageError
from splitserve.protocol.messages import Envelope
from splitserve.protocol.network import is_loopback, join_address, split_address
from splitserve.protocol.session import process_of
from splitserve.protocol.user_key import user_key_file
from splitserve.throttled_log import ThrottledLog

log = logging.getLogger(__name__)

_QUEUED_MESSAGES = 16384
_FRAMES_A_CALL = 4096
_CHECK_EVERY_S = 0.5
_FAILURES_OF_A_WRONG_KEY = 5
"""A listener hangs up on a wrong key without a word, as one that dies in a handshake does once."""


class _Channel:
    def __init__(self, socket_type: int, events: int) -> None:
        self._codec = EnvelopeCodec()
        self._malformed = ThrottledLog(log)
        self._routed = socket_type == zmq.ROUTER
        self._route = b""
        self._frames = 0
        self._context = zmq.Context()
        self.socket = self._context.socket(socket_type)
        self.socket.hwm = _QUEUED_MESSAGES
        self.socket.maxmsgsize = LONGEST_MESSAGE_BYTES
        self._monitor = zmq_sockets.Monitor(self.socket, events)

    @property
    def readable(self) -> bool:
        return zmq_sockets.is_readable(self.socket)

    def receive(self) -> Iterator[Envelope]:
        """What has arrived, without waiting. Of a flood it takes only a part, and stays `readable`."""
        for _ in range(_FRAMES_A_CALL):
            if not self._frames and not self.readable:
                return
            frame = self.socket.recv()
            self._frames += 1
            if self.socket.get(zmq.RCVMORE):
                self._route = frame
                continue
            frames, self._frames = self._frames - self._routed, 0
            try:
                yield self._open(frame, frames)
            except MalformedMessageError as error:
                self._malformed.add(f"dropped a malformed message: {error}")

    def close(self) -> None:
        """Returns once what was sent has gone out, or the socket's linger is over."""
        self._monitor.close()
        self.socket.close()
        self._context.term()

    def _open(self, data: bytes, frames: int) -> Envelope:
        if frames != 1:
            raise MalformedMessageError(f"it has {frames:,} frames")
        envelope = self._codec.decode(data)
        if self._routed and process_of(envelope.sender).encode() != self._route:
            raise MalformedMessageError("it names a sender other than its connection's")
        return envelope


class NodeChannel(_Channel):
    def __init__(self, coordinator: str, key: bytes | None = None) -> None:
        if key is None and not is_loopback(split_address(coordinator)[0]):
            raise key_needed(f"The coordinator at {coordinator}")
        curve = Curve(key)
        ends = zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED
        super().__init__(zmq.DEALER, ends | zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq_sockets.HANDSHAKE_FAILED)
        self._coordinator = coordinator
        self._key_was_given = key is not None
        self._check_at = 0.0
        self._failures = 0
        self._abandoned = False
        self.process = secrets.token_hex(8)
        """Names this process to the coordinator, across all of its incarnations."""
        self.socket.routing_id = self.process.encode()
        self.socket.immediate = True  # nothing queues for a coordinator that is not there
        self.socket.linger = 2000  # milliseconds, for the last tokens and `Leave`
        self.socket.connect_timeout = 2000  # or TCP's back-off would outlast a partition by minutes
        zmq_sockets.drop_dead_connections(self.socket, after_s=4)
        curve.present(self.socket)
        zmq_sockets.dial(self.socket, coordinator)

    def send(self, envelope: Envelope) -> None:
        try:
            self.socket.send(self._codec.encode(envelope), zmq.NOBLOCK)
        except zmq.Again:
            log.debug("dropped a %s", type(envelope.message).__name__)

    def receive(self) -> Iterator[Envelope]:
        """Raises `SetupError` if the coordinator and this node do not hold the same key."""
        if (now := time.monotonic()) >= self._check_at:
            self._check_at = now + _CHECK_EVERY_S
            self._check_connection()
        return super().receive()

    def _check_connection(self) -> None:
        abandoned, failures = self._abandoned, self._failures
        for event in self._monitor.events():
            abandoned, self._abandoned = False, event == zmq.EVENT_DISCONNECTED
            if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                failures = self._failures = 0
            elif event & zmq_sockets.HANDSHAKE_FAILED:
                self._failures += 1
        if self._failures > failures:
            self._blame_key()
        if abandoned:  # after a breach of its protocol, such as an outsize frame, ZeroMQ never dials again
            self._abandoned = False
            self.socket.disconnect(f"tcp://{self._coordinator}")
            zmq_sockets.dial(self.socket, self._coordinator)

    def _blame_key(self) -> None:
        subject = f"The coordinator at {self._coordinator}"
        match zmq_sockets.mechanism_at(self._coordinator):
            case "NULL":
                raise SetupError(f"{subject} has no key, so it cannot be trusted. Is it an earlier release?")
            case "CURVE" if self._failures >= _FAILURES_OF_A_WRONG_KEY:
                if self._key_was_given:
                    raise SetupError(
                        f"{subject} refuses this node's key. Give both the same --cluster-key-file."
                    )
                raise SetupError(
                    f"{subject} refuses this user's key, {user_key_file()}. Run both as one user, or give "
                    "both the same --cluster-key-file."
                )


class CoordinatorChannel(_Channel):
    def __init__(self, listener: socket.socket, key: bytes | None = None) -> None:
        """Takes over a TCP socket that already listens."""
        host, port = listener.getsockname()[:2]
        self.address = join_address(host, port)
        if key is None and not is_loopback(host):
            raise key_needed(f"The control address {self.address}")
        curve = Curve(key)
        refusals = zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_AUTH
        super().__init__(zmq.ROUTER, zmq.EVENT_DISCONNECTED | refusals)
        self._refused = ThrottledLog(log)
        self.socket.linger = 200
        self.socket.router_mandatory = True
        self.socket.router_handover = True
        self.socket.ipv6 = ":" in host
        # This only frees descriptors: it is silence that evicts a node.
        zmq_sockets.drop_dead_connections(self.socket, after_s=120)
        curve.guard(self.socket)
        listener.setblocking(False)
        self.socket.set(zmq.USE_FD, listener.detach())
        self.socket.bind(f"tcp://{self.address}")

    @property
    def descriptors(self) -> tuple[int, int]:
        """They turn readable when there may be news for `receive`, and for `lost_a_connection`."""
        return int(self.socket.get(zmq.FD)), int(self._monitor.socket.get(zmq.FD))

    def lost_a_connection(self) -> bool:
        """Whether one has ended since the last call. ZeroMQ does not say whose."""
        events = set(self._monitor.events())
        if events - {zmq.EVENT_DISCONNECTED}:
            self._refused.add("refused a connection: its key is wrong or missing, or it is not a node")
        return zmq.EVENT_DISCONNECTED in events

    def send(self, envelope: Envelope) -> bool:
        """False if the node has disconnected or has stopped reading."""
        route = process_of(envelope.receiver).encode()
        try:
            self.socket.send_multipart([route, self._codec.encode(envelope)], zmq.NOBLOCK)
        except zmq.ZMQError as error:
            if error.errno not in (zmq.EHOSTUNREACH, zmq.EAGAIN):
                raise
            return False
        return True
