"""Carries out a node's transport commands, off its step loop, and collects what happens."""

import contextlib
import logging
import os
import queue
import threading
import time
from collections import deque
from collections.abc import Iterator

from splitserve.errors import SetupError
from splitserve.kv_transfer.effects import (
    Closed,
    CloseGate,
    Disconnect,
    Notify,
    OpenGate,
    OpenLane,
    Route,
    TransportCommand,
    TransportEvent,
    Write,
    Written,
)
from splitserve.kv_transfer.gates import Gates
from splitserve.kv_transfer.pool_memory import PoolMemory
from splitserve.kv_transfer.transports.interface import Connection, Post, Transport, require_inside
from splitserve.kv_transfer.transports.shm import ShmTransport
from splitserve.kv_transfer.transports.ucx import UcxTransport
from splitserve.kv_transfer.transports.ucx_agent import installed_nixl
from splitserve.kv_transfer.transports.zmq import ZmqTransport
from splitserve.protocol.messages import CloseLink, OpenLink, TransportChoice, TransportName
from splitserve.protocol.network import Network

log = logging.getLogger(__name__)

_TEST_BYTES = 8 << 20
_MOST_TEST_BLOCKS = 64


class _LinkThread(threading.Thread):
    """Each link has its own thread, so a frozen peer holds up only the blocks meant for it."""

    def __init__(
        self, transport: Transport | None, command: OpenLink, memory: PoolMemory, post: Post
    ) -> None:
        super().__init__(name=f"link-{command.link}", daemon=True)
        self._transport = transport
        self._command = command
        self._route = command.route if isinstance(command, OpenLane) else Route()
        self._memory = memory
        self._post = post
        self._closing = False
        self.work: queue.SimpleQueue[Write | Notify | None] = queue.SimpleQueue()

    def close(self) -> None:
        self._closing = True
        self.work.put(None)

    def run(self) -> None:
        link, address = self._command.link, self._command.address
        reason = "closed"
        try:
            if self._transport is None:
                raise OSError("this node does not have that transport")
            with contextlib.closing(self._transport.connect(link, address, self._route)) as connection:
                connection.announce(self._measure(connection))
                while (item := self.work.get()) is not None and not self._closing:
                    if isinstance(item, Write):
                        self._check(item)
                        connection.write(item)
                        self._post(Written(link))
                    else:
                        connection.notify(item.notice)
        except (OSError, ValueError) as error:  # the second, of an address that cannot be encoded
            reason = f"{self._command.transport} to {address}: {error}"
        finally:
            self._post(Closed(link, reason))

    def _check(self, write: Write) -> None:
        require_inside(write.sources, self._memory.blocks, "sender")
        if len(write.sources) != len(write.targets):
            raise OSError(f"the grant has {len(write.targets)} blocks for {len(write.sources)}")

    def _measure(self, connection: Connection) -> float:
        connection.write_test_blocks(1)  # connects, and touches the pages
        size = self._route.bytes_of(self._memory.block_bytes)
        count = min(max(_TEST_BYTES // size, 1), _MOST_TEST_BLOCKS)
        started = time.perf_counter()
        connection.write_test_blocks(count)
        return count * size / (time.perf_counter() - started) / 1e9


class DataPlane:
    def __init__(self, memory: PoolMemory, network: Network, transport: TransportChoice = "auto") -> None:
        self._memory = memory
        self._events: deque[TransportEvent] = deque()
        self._links: dict[int, _LinkThread] = {}
        self._gates = Gates()
        self.wake_descriptor, self._waker = os.pipe()
        """Readable when there may be events."""
        os.set_blocking(self.wake_descriptor, False)
        os.set_blocking(self._waker, False)
        self._transports: dict[TransportName, Transport] = {}
        self._ucx: UcxTransport | None = None
        try:
            self._transports["zmq"] = ZmqTransport(memory, self._gates, self._post, network)
            if memory.shareable:
                self._transports["shm"] = ShmTransport(memory, self._post)
            if transport == "ucx" or (transport == "auto" and not network.is_loopback and installed_nixl()):
                self._start_ucx(network, required=transport == "ucx")
        except BaseException:
            self.close()
            raise

    @property
    def addresses(self) -> dict[TransportName, str]:
        return {name: transport.address for name, transport in self._transports.items()}

    def execute(self, command: TransportCommand) -> None:
        match command:
            # A rank may hear of a link after it has reported that link `Closed`.
            case Write() | Notify() if thread := self._links.get(command.link):
                thread.work.put(command)
            case OpenGate():
                self._gates.open(command)
            case CloseGate():
                self._gates.close(command.attempt)
            case OpenLink():
                transport = self._transports.get(command.transport)
                thread = _LinkThread(transport, command, self._memory, self._post)
                self._links[command.link] = thread
                thread.start()
            case CloseLink() if thread := self._links.get(command.link):
                thread.close()
            case Disconnect() if self._ucx:  # shm cannot shut a sender out, and zmq has its gates
                self._ucx.disconnect(command.link)

    def events(self) -> Iterator[TransportEvent]:
        """Execute every pending command before taking these: `Closed` retires its link."""
        while self._events:
            event = self._events.popleft()
            if isinstance(event, Closed) and (thread := self._links.pop(event.link, None)):
                thread.join()  # it may still be waking the loop
            yield event

    def clear_wake(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.read(self.wake_descriptor, 1 << 16)

    def close(self) -> None:
        for thread in self._links.values():
            thread.close()
        for transport in self._transports.values():
            transport.close()
        for thread in self._links.values():
            thread.join()
        os.close(self.wake_descriptor)
        os.close(self._waker)

    def _start_ucx(self, network: Network, *, required: bool) -> None:
        if not installed_nixl():
            raise SetupError("The ucx transport needs NIXL: pip install 'splitserve[ucx]'")
        try:
            self._ucx = self._transports["ucx"] = UcxTransport(self._memory, self._post, network)
        except OSError as error:
            if required:
                raise SetupError(f"Cannot start the ucx transport: {error}") from error
            log.warning("cannot start the ucx transport, so going without it: %s", error)

    def _post(self, event: TransportEvent) -> None:
        """From any thread."""
        self._events.append(event)
        with contextlib.suppress(BlockingIOError):  # a full pipe is already readable
            os.write(self._waker, b"\0")
