"""The links between nodes: which should exist, and which work."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from coordinator.registry import Member, Registry
from kv_transfer.protocol.messages import CloseLink, OpenLink, TransportName

log = logging.getLogger(__name__)

AVOID_S = 10.0
"""How long a pair of nodes is left unlinked after a failure."""

_OPENING_S = 15.0
_LINKED_ROLES = (("prefill", "decode"), ("prefill", "mixed"), ("mixed", "decode"))


@dataclass(slots=True, eq=False)
class Link:
    id: int
    source: Member
    target: Member
    transport: TransportName
    since: float
    state: Literal["opening", "up", "down"] = "opening"
    gigabytes_per_s: float | None = None
    failure: str = ""


class Links:
    def __init__(
        self, registry: Registry, transport: TransportName | Literal["auto"], ids: Iterator[int]
    ) -> None:
        self._registry = registry
        self._transport = transport
        self._ids = ids
        self.by_id: dict[int, Link] = {}
        self._into: dict[Member, dict[Member, Link]] = {}

    def add_member(self, member: Member, now: float) -> None:
        self._into[member] = {}
        for other in self._into:
            for source, target in ((member, other), (other, member)):
                if (source.info.role, target.info.role) in _LINKED_ROLES:
                    self._open(source, target, now)

    def remove_member(self, member: Member, now: float) -> None:
        for link in self.of(member):
            self.fail(link, f"{member.id} is gone", now)
            del self.by_id[link.id], self._into[link.target][link.source]
        self._into.pop(member, None)

    def of(self, member: Member) -> list[Link]:
        return [link for link in self.by_id.values() if member in (link.source, link.target)]

    def usable_into(self, target: Member) -> list[Link]:
        return [link for link in self._into[target].values() if link.state == "up"]

    def mark_up(self, link: Link, gigabytes_per_s: float, now: float) -> None:
        if link.state == "opening":
            link.state, link.since, link.gigabytes_per_s = "up", now, gigabytes_per_s
            log.info(
                "%s to %s: %s at %.1f GB/s", link.source.id, link.target.id, link.transport, gigabytes_per_s
            )

    def fail(self, link: Link, reason: str, now: float) -> None:
        if link.state != "down":
            link.state, link.since, link.failure = "down", now, reason
            self._registry.send(link.source, CloseLink(link.id))
            self._registry.send(link.target, CloseLink(link.id))

    def tick(self, now: float) -> None:
        for link in list(self.by_id.values()):
            if link.state == "opening" and now - link.since > _OPENING_S:
                self.fail(link, f"no test block crossed in {_OPENING_S:g} s", now)
            elif link.state == "down" and now - link.since > AVOID_S:
                del self.by_id[link.id]
                self._open(link.source, link.target, now)

    def _open(self, source: Member, target: Member, now: float) -> None:
        """Under a new number, so that a grant made for an old link cannot be filled through this one."""
        shares_memory = source.info.host == target.info.host and "shm" in target.info.addresses
        best: TransportName = "shm" if shares_memory else "zmq"
        link = Link(
            next(self._ids), source, target, best if self._transport == "auto" else self._transport, now
        )
        self.by_id[link.id] = self._into[target][source] = link
        if link.transport == "shm" and not shares_memory:
            self.fail(link, "the two nodes cannot share memory; use --transport auto or zmq", now)
        else:
            self._registry.send(
                source, OpenLink(link.id, link.transport, target.info.addresses[link.transport])
            )
