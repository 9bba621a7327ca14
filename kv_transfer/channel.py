"""The control channel: envelopes between nodes and the coordinator, over ZeroMQ.

No send ever blocks. A message that does not fit is dropped, and its session notices the gap.
"""

import logging
import secrets
import socket
from collections.abc import Iterator

import zmq

from kv_transfer.protocol.codec import EnvelopeCodec, MalformedMessageError
from kv_transfer.protocol.messages import Envelope
from kv_transfer.protocol.session import process_of

log = logging.getLogger(__name__)

_QUEUED_MESSAGES = 16384
_LONGEST_MESSAGE_BYTES = 64 << 20


class _Channel:
    def __init__(self, socket_type: int) -> None:
        self._codec = EnvelopeCodec()
        self._context = zmq.Context()
        self.socket = self._context.socket(socket_type)
        self.socket.linger = 200  # milliseconds, for a last `Leave`
        self.socket.hwm = _QUEUED_MESSAGES
        self.socket.maxmsgsize = _LONGEST_MESSAGE_BYTES

    @property
    def readable(self) -> bool:
        return bool(int(self.socket.get(zmq.EVENTS)) & zmq.POLLIN)

    def receive(self) -> Iterator[Envelope]:
        """What has arrived, without waiting."""
        while self.readable:
            try:
                yield self._codec.decode(self.socket.recv_multipart()[-1])
            except MalformedMessageError as error:
                log.warning("dropped a malformed message: %s", error)

    def close(self) -> None:
        self.socket.close()
        self._context.term()


class NodeChannel(_Channel):
    def __init__(self, coordinator: str) -> None:
        super().__init__(zmq.DEALER)
        self.process = secrets.token_hex(8)
        """Names this process to the coordinator, across all of its incarnations."""
        self.socket.routing_id = self.process.encode()
        self.socket.immediate = True  # nothing queues for a coordinator that is not there
        self.socket.connect(f"tcp://{coordinator}")

    def send(self, envelope: Envelope) -> None:
        try:
            self.socket.send(self._codec.encode(envelope), zmq.NOBLOCK)
        except zmq.Again:
            log.debug("dropped a %s", type(envelope.message).__name__)


class CoordinatorChannel(_Channel):
    def __init__(self, listener: socket.socket) -> None:
        """Takes over a TCP socket that already listens."""
        super().__init__(zmq.ROUTER)
        host, port = listener.getsockname()[:2]
        self.address = f"{host}:{port}"
        self.socket.router_mandatory = True
        self.socket.router_handover = True
        listener.setblocking(False)
        self.socket.set(zmq.USE_FD, listener.detach())
        self.socket.bind(f"tcp://{self.address}")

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
