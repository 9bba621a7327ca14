"""A link between two simulated nodes, which behaves as the real transport of its kind does."""

from functools import partial

from kv_transfer.protocol.effects import Accepted, Arrived, Closed, Drained, Write, Written
from kv_transfer.protocol.messages import Landed
from tests.support.simulator.clock import Pipe


class SimulatedLink:
    def __init__(self, world, command, source, target):
        self.id = command.link
        self.one_sided = command.transport == "shm"
        self.source, self.target = source, target
        self._world = world
        self.thread = Pipe(source.after, world.delay)
        """The sender's thread, which freezes and dies with its node."""
        self.wire = Pipe(world.clock.after, world.delay)
        self.open = True
        self.thread.put(self._connect)

    def execute(self, command):
        if not isinstance(command, Write):
            self.thread.put(partial(self._notify, command.notice))
            return
        for index in range(len(command.sources)):
            self.thread.put(partial(self._copy, command, index))
        self.thread.put(partial(self._finish, command))

    def close(self, reason="closed"):
        self.thread.clear()
        self.thread.put(partial(self.end, reason))

    def end(self, reason):
        if self.open:
            self.open = False
            self.source.post(Closed(self.id, reason))
            if self.one_sided:
                self.wire.put(partial(self.target.post, Drained(self.id)))

    def _connect(self):
        if self._works():
            self.wire.put(partial(self.target.post, Accepted(self.id, 1.0, self.one_sided)))

    def _works(self):
        if not self.target.alive or self._world.links_cut:
            self.end("the receiver cannot be reached")
        return self.open

    def _copy(self, write, index):
        if not self._works():
            return
        data = list(self.source.runner.pool[write.sources[index]])
        if self.one_sided:
            self.target.written_by_peer(write.attempt, write.targets[index], data)
        elif not self._world.loses_piece():
            self.wire.put(partial(self._receive, write.attempt, write.start + index, data))

    def _receive(self, attempt, index, data):
        with self.target.gates.entering(self.id, attempt, index) as block:
            if block is not None:
                self.target.written_by_peer(attempt, block, data)

    def _finish(self, write):
        if self._works():
            self._notify(Landed(write.attempt, write.start, write.start + len(write.sources)))
            self.source.post(Written(self.id))

    def _notify(self, notice):
        if self._works() and not self._world.loses_notice():
            self.wire.put(partial(self._arrive, notice))

    def _arrive(self, notice):
        gated = isinstance(notice, Landed) and not self.one_sided
        if not gated or self.target.gates.filled(notice.attempt) >= notice.stop:
            self.target.post(Arrived(self.id, notice))
