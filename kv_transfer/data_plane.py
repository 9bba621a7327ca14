"""Carries out a node's transport commands, off its step loop, and collects what happens."""

import contextlib
import os
import queue
import threading
import time
from collections import deque
from collections.abc import Iterator

from kv_transfer.gates import Gates
from kv_transfer.network import Network
from kv_transfer.pool_memory import PoolMemory
from kv_transfer.protocol.effects import (
    Closed,
    CloseGate,
    Disconnect,
    Notify,
    OpenGate,
    TransportCommand,
    TransportEvent,
    Write,
    Written,
)
from kv_transfer.protocol.messages import CloseLink, OpenLink, TransportChoice, TransportName
from kv_transfer.transports.interface import Connection, Post, Transport
from kv_transfer.transports.shm import ShmTransport
from kv_transfer.transports.zmq import ZmqTransport

_TEST_BYTES = 8 << 20
_MOST_TEST_BLOCKS = 64


class _LinkThread(threading.Thread):
    """Each link has its own thread, so a frozen peer holds up only the blocks meant for it."""

    def __init__(self, transport: Transport, command: OpenLink, block_bytes: int, post: Post) -> None:
        super().__init__(name=f"link-{command.link}", daemon=True)
        self._transport = transport
        self._command = command
        self._block_bytes = block_bytes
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
            with contextlib.closing(self._transport.connect(link, address)) as connection:
                connection.announce(self._measure(connection))
                while (item := self.work.get()) is not None and not self._closing:
                    if isinstance(item, Write):
                        connection.write(item)
                        self._post(Written(link))
                    else:
                        connection.notify(item.notice)
        except OSError as error:
            reason = f"{self._command.transport} to {address}: {error}"
        finally:
            self._post(Closed(link, reason))

    def _measure(self, connection: Connection) -> float:
        connection.write_test_blocks(1)  # connects, and touches the pages
        count = min(max(_TEST_BYTES // self._block_bytes, 1), _MOST_TEST_BLOCKS)
        started = time.perf_counter()
        connection.write_test_blocks(count)
        return count * self._block_bytes / (time.perf_counter() - started) / 1e9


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
        self._transports: dict[TransportName, Transport] = {
            "zmq": ZmqTransport(memory, self._gates, self._post, network)
        }
        if memory.shareable:
            self._transports["shm"] = ShmTransport(memory, self._post)

    @property
    def addresses(self) -> dict[TransportName, str]:
        return {name: transport.address for name, transport in self._transports.items()}

    def execute(self, command: TransportCommand) -> None:
        match command:
            case Write() | Notify():
                self._links[command.link].work.put(command)
            case OpenGate():
                self._gates.open(command)
            case CloseGate():
                self._gates.close(command.attempt)
            case OpenLink():
                transport = self._transports[command.transport]
                thread = _LinkThread(transport, command, self._memory.block_bytes, self._post)
                self._links[command.link] = thread
                thread.start()
            case CloseLink():
                self._links[command.link].close()
            case Disconnect():
                pass  # neither shm nor zmq can shut a sender out

    def events(self) -> Iterator[TransportEvent]:
        """Execute every pending command before taking these: `Closed` retires its link."""
        while self._events:
            event = self._events.popleft()
            if isinstance(event, Closed):
                del self._links[event.link]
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

    def _post(self, event: TransportEvent) -> None:
        self._events.append(event)
        with contextlib.suppress(BlockingIOError):  # a full pipe is already readable
            os.write(self._waker, b"\0")
