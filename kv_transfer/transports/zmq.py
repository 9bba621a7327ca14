"""Between any two nodes, over TCP: blocks go out as zero-copy frames, and the receiver copies them in.

Each write is acknowledged. That tells the sender when its blocks are no longer read, bounds what waits at
the receiver, and shows up a dead link.
"""

import contextlib
import logging
import threading
from dataclasses import dataclass

import zmq

from kv_transfer.gates import Gates
from kv_transfer.network import Network
from kv_transfer.pool_memory import PoolMemory
from kv_transfer.protocol.codec import Codec, MalformedMessageError
from kv_transfer.protocol.effects import Accepted, Arrived, Write
from kv_transfer.protocol.messages import Landed, Notice
from kv_transfer.transports.interface import LINK_TIMEOUT_S, Post

log = logging.getLogger(__name__)

_QUEUED_BLOCKS = 32


@dataclass(frozen=True, slots=True)
class _Piece:
    """Heads the frame that holds block `index` of a grant."""

    attempt: int
    index: int


@dataclass(frozen=True, slots=True)
class _TestPiece:
    acknowledge: bool


class ZmqTransport:
    def __init__(self, memory: PoolMemory, gates: Gates, post: Post, network: Network) -> None:
        self._memory = memory
        self._gates = gates
        self._post = post
        self._codec = Codec(Notice | Accepted | _Piece | _TestPiece)
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.ROUTER)
        self._socket.linger = 0
        self._socket.rcvhwm = _QUEUED_BLOCKS
        self._socket.maxmsgsize = max(memory.block_bytes, 1 << 17)
        self.address = network.address(self._socket.bind_to_random_port(f"tcp://{network.host}"))
        self._thread = threading.Thread(target=self._listen, name="zmq-receiver", daemon=True)
        self._thread.start()

    def connect(self, link: int, address: str) -> "ZmqConnection":
        return ZmqConnection(self._context, self._memory, self._codec, link, address)

    def close(self) -> None:
        self._context.term()  # interrupts every blocked call, whose thread then closes its socket
        self._thread.join()

    def _listen(self) -> None:
        with self._socket, contextlib.suppress(zmq.ContextTerminated):
            while True:
                peer = self._socket.recv()
                try:
                    acknowledge = self._take(*self._codec.decode(self._socket.recv(), int))
                except MalformedMessageError as error:
                    log.warning("dropped a malformed message: %s", error)
                    acknowledge = False
                while self._socket.rcvmore:
                    self._socket.recv(copy=False)
                if acknowledge:
                    self._socket.send_multipart([peer, b""])

    def _take(self, link: int, message: Notice | Accepted | _Piece | _TestPiece) -> bool:
        """Act on one message, and say whether its sender waits for an acknowledgement."""
        match message:
            case _Piece():
                with self._gates.entering(link, message.attempt, message.index) as block:
                    if block is not None:
                        self._receive_block(block)
            case _TestPiece():
                self._receive_block(self._memory.blocks)
                return message.acknowledge
            case Accepted():
                self._post(Accepted(link, message.gigabytes_per_s, one_sided=False))
            case Landed():
                # Pieces can be lost in a reconnection, so the sender's word is not enough.
                if self._gates.filled(message.attempt) >= message.stop:
                    self._post(Arrived(link, message))
                return True
            case _:
                self._post(Arrived(link, message))
        return False

    def _receive_block(self, block: int) -> None:
        with self._memory.incoming(block) as row:
            if not self._socket.rcvmore or self._socket.recv_into(row) != self._memory.block_bytes:
                raise MalformedMessageError("a block has the wrong size")


class ZmqConnection:
    def __init__(
        self,
        context: "zmq.Context[zmq.Socket[bytes]]",
        memory: PoolMemory,
        codec: Codec,
        link: int,
        address: str,
    ) -> None:
        self._memory = memory
        self._codec = codec
        self._link = link
        self._socket = context.socket(zmq.DEALER)
        self._socket.linger = 0
        self._socket.sndhwm = _QUEUED_BLOCKS
        self._socket.sndtimeo = self._socket.rcvtimeo = int(LINK_TIMEOUT_S * 1000)
        try:
            self._socket.connect(f"tcp://{address}")
        except zmq.ZMQError as error:
            self._socket.close()
            raise OSError(str(error)) from error

    def write_test_blocks(self, count: int) -> None:
        for index, data in enumerate(self._memory.outgoing([self._memory.blocks] * count)):
            self._send(_TestPiece(acknowledge=index == count - 1), data)
        self._await_acknowledgement()

    def announce(self, gigabytes_per_s: float) -> None:
        self._send(Accepted(self._link, gigabytes_per_s, one_sided=False))

    def write(self, write: Write) -> None:
        for index, data in enumerate(self._memory.outgoing(write.sources), write.start):
            self._send(_Piece(write.attempt, index), data)
        self._send(Landed(write.attempt, write.start, write.start + len(write.sources)))
        self._await_acknowledgement()

    def notify(self, notice: Notice) -> None:
        self._send(notice)

    def close(self) -> None:
        self._socket.close()

    def _send(self, message: object, block: memoryview | None = None) -> None:
        header = self._codec.encode(message, self._link)
        try:
            if block is None:
                self._socket.send(header)
            else:
                self._socket.send(header, zmq.SNDMORE)
                self._socket.send(block, copy=False)
        except zmq.ZMQError as error:
            raise TimeoutError("the receiver takes no data") from error

    def _await_acknowledgement(self) -> None:
        try:
            self._socket.recv()
        except zmq.ZMQError as error:
            raise TimeoutError(f"no answer in {LINK_TIMEOUT_S:g} s") from error
