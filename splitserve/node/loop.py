"""A node's step loop: it carries out what the node's state machine decides."""

import math
import time

import zmq

from kv_transfer.channel import NodeChannel
from kv_transfer.data_plane import DataPlane
from kv_transfer.protocol.node_machine import NodeMachine
from paged_engine.core.stepping import Stepper


class NodeLoop:
    """Heartbeats come from this loop too, so a node whose steps have stopped does not look healthy."""

    def __init__(self, machine: NodeMachine, stepper: Stepper, channel: NodeChannel, data: DataPlane) -> None:
        self._machine = machine
        self._stepper = stepper
        self._channel = channel
        self._data = data
        self._poller = zmq.Poller()
        self._poller.register(channel.socket, zmq.POLLIN)
        self._poller.register(data.wake_descriptor, zmq.POLLIN)
        self.stopping = False

    def stop(self) -> None:
        """Leave the cluster after the step under way. Safe in a signal handler or another thread."""
        self.stopping = True

    def run(self) -> None:
        machine = self._machine
        while machine.left_because is None:
            now = time.monotonic()
            for event in self._data.events():
                machine.on_event(event, now)
            for envelope in self._channel.receive():
                machine.receive(envelope, now)
            if self.stopping:
                machine.leave("it was told to stop")
            chunks = machine.plan(now)
            self._flush()
            if chunks or self._stepper.in_flight:
                self._stepper.advance(chunks, machine.complete)
                self._flush()
            else:
                self._poller.poll(math.ceil(max(machine.next_pulse_at - time.monotonic(), 0) * 1000))
                self._data.clear_wake()

    def _flush(self) -> None:
        commands, envelopes = self._machine.flush()
        for command in commands:
            self._data.execute(command)
        for envelope in envelopes:
            self._channel.send(envelope)
