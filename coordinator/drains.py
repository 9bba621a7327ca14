"""Emptying a node: its sequences move to its peers with their KV, and then it is dismissed."""

import logging

from coordinator.dispatcher import Dispatcher
from coordinator.links import Links
from coordinator.placement import way_out
from coordinator.registry import Member, Registry
from kv_transfer.protocol.messages import Dismiss, Drain

log = logging.getLogger(__name__)


class Drains:
    def __init__(self, registry: Registry, links: Links, dispatcher: Dispatcher, limit_s: float) -> None:
        self._registry = registry
        self._links = links
        self._dispatcher = dispatcher
        self._limit_s = limit_s
        self._deadlines: dict[Member, float] = {}

    def begin(self, member: Member, now: float) -> None:
        if member.state not in ("joining", "ready"):
            return
        log.info("%s is draining", member.id)
        member.state = "draining"
        self._deadlines[member] = now + self._limit_s
        self._registry.send(member, Drain())

    def advance(self, now: float) -> None:
        """Move what can be moved. A sequence with nowhere to go keeps running where it is."""
        for member, deadline in list(self._deadlines.items()):
            if member.state == "draining" and now < deadline and self._dispatcher.depends_on(member):
                self._move_from(member, now)
                continue
            del self._deadlines[member]
            self._registry.send(member, Dismiss())

    def _move_from(self, member: Member, now: float) -> None:
        requests = self._dispatcher.running_on(member)
        if requests:
            self._links.open_from(member, now)
        for request in requests:
            if link := way_out(request, self._links.out_of(member)):
                self._dispatcher.move(request, link, now)
