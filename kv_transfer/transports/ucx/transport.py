"""Listens for `ucx` links, and opens them."""

import dataclasses
import logging
import socket
import threading

from splitserve.kv_transfer.effects import OpenLane
from splitserve.kv_transfer.pool_memory import PoolMemory
from splitserve.kv_transfer.transports.interface import Post
from splitserve.kv_transfer.transports.ucx.agent import Agent, warn_if_exposed
from splitserve.kv_transfer.transports.ucx.incoming import IncomingLink
from splitserve.kv_transfer.transports.ucx.outgoing import UcxConnection
from splitserve.protocol.cluster_key import stretch
from splitserve.protocol.network import Network, open_listener
from splitserve.throttled_log import ThrottledLog

log = logging.getLogger(__name__)

_MOST_STRANGERS = 128
"""Connections that have not yet answered their challenge. Each holds a thread for a few seconds."""


class UcxTransport:
    def __init__(self, memory: PoolMemory, post: Post, network: Network) -> None:
        """Raises `OSError` if UCX cannot register the pool, or the port is taken."""
        self._memory = memory
        self._post = post
        self._network = dataclasses.replace(
            network, key=network.key and stretch(network.key, b"splitserve ucx")
        )
        self._warnings = ThrottledLog(log)
        self._closing = threading.Event()
        self._incoming: list[IncomingLink] = []
        warn_if_exposed(network)
        Agent(memory.region(), network, network.host, receives=False).close()  # fail now, not on a link
        self._listener = open_listener(network.host, network.port_to_bind(1))
        self.address = network.address(self._listener.getsockname()[1], 1)
        self._thread = threading.Thread(target=self._listen, name="ucx-listener", daemon=True)
        self._thread.start()

    def connect(self, lane: OpenLane) -> UcxConnection:
        return UcxConnection(self._memory, self._network, self._closing, lane)

    def disconnect(self, link: int) -> None:
        """Shut a link's sender out, where that is possible. `Drained` follows."""
        for incoming in self._incoming:
            if incoming.link == link:
                incoming.disconnect()

    def close(self) -> None:
        self._closing.set()
        self._listener.shutdown(socket.SHUT_RDWR)  # interrupts `accept`
        self._thread.join()
        self._listener.close()
        for incoming in self._incoming:
            incoming.close()

    def _listen(self) -> None:
        while not self._closing.is_set():
            try:
                self._admit(self._listener.accept()[0])
            except (OSError, RuntimeError) as error:
                if not self._closing.wait(0.1):  # with no descriptor or thread left, do not spin
                    self._warnings.add(f"cannot accept a ucx link: {error}")

    def _admit(self, peer: socket.socket) -> None:
        alive = [incoming for incoming in self._incoming if incoming.is_alive()]
        if sum(not incoming.trusted for incoming in alive) >= _MOST_STRANGERS:
            peer.close()
            return
        incoming = IncomingLink(peer, self._memory, self._network, self._post, self._warnings)
        self._incoming = [*alive, incoming]  # a new list, since the node's loop may be reading the old one
        incoming.start()
