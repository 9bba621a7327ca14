"""Which nodes are members of the cluster."""

import itertools
import logging
from dataclasses import dataclass, field
from typing import Literal

from coordinator.effects import Effects
from coordinator.load import Load
from kv_transfer.protocol.messages import (
    Assign,
    Envelope,
    NodeInfo,
    NodeStats,
    Refused,
    Role,
    ToNode,
    Welcome,
)
from kv_transfer.protocol.session import Session
from paged_engine.core.cost_model import CostModel, cost_at

log = logging.getLogger(__name__)

LONGEST_ID = 100


@dataclass(slots=True, eq=False)
class Member:
    id: str
    info: NodeInfo
    session: Session
    rejoined: bool
    role: Role
    pinned: bool
    """Its role was set by hand."""
    threads: int
    spare: bool = False
    """It lends its cores to another node of its host, and gets only what that one has no room for."""
    load: Load = field(default_factory=Load)
    costs: dict[int, CostModel] = field(default_factory=dict)
    """By thread count, from its last heartbeat."""
    stats: NodeStats | None = None
    """From its last heartbeat. The first proves that its `Join` was not an old message."""
    state: Literal["joining", "ready", "draining", "gone"] = "joining"

    @property
    def ready(self) -> bool:
        """Whether new work may be placed on it."""
        return self.state == "ready"

    @property
    def cost(self) -> CostModel:
        return self.costs.get(self.threads) or cost_at(self.costs, self.threads)


class Registry:
    def __init__(
        self, incarnation: str, revision: dict[str, str], timeout_s: float, effects: Effects
    ) -> None:
        """`revision` holds the fields on which a node must also agree with the coordinator."""
        self._incarnation = incarnation
        self._revision = revision
        self._nodes_revision: dict[str, str] = {}
        self._timeout_s = timeout_s
        self._effects = effects
        self.members: dict[str, Member] = {}
        """By incarnation."""

    def admit(self, incarnation: str, info: NodeInfo, now: float, *, rejoined: bool) -> None:
        if reason := self._mismatch(info) or _flaw_in(info.name):
            log.warning("refused a %s node (pid %d): %r", info.role, info.pid, reason)
            self.answer(incarnation, Refused(reason))
            return
        self._nodes_revision = info.revision
        session = Session(self._incarnation, incarnation, now)
        member = Member(
            self._unused_id(info.name), info, session, rejoined, info.role, info.pinned, info.threads
        )
        if info.name and member.id != info.name:
            log.warning("the id %s is taken, so pid %d joins as %s", info.name, info.pid, member.id)
        self.members[incarnation] = member
        self.send(member, Welcome(member.id, self._timeout_s))

    def remove(self, member: Member) -> None:
        member.state = "gone"
        del self.members[member.session.remote]

    def assign(self, member: Member) -> None:
        """Tell a node the role and the threads that it now has here."""
        self.send(member, Assign(member.role, member.pinned, member.threads))

    def forget_revision(self) -> None:
        """Let the next node set the revision. No node and no request of the present one may be left."""
        self._nodes_revision = {}

    def ready(self) -> list[Member]:
        return [member for member in self.members.values() if member.state == "ready"]

    def silent(self, now: float) -> list[Member]:
        return [m for m in self.members.values() if now - m.session.heard_at > self._timeout_s]

    def send(self, member: Member, message: ToNode) -> None:
        if member.session.remote in self.members:
            self._effects.envelopes.append(member.session.wrap(message))

    def answer(self, incarnation: str, message: ToNode) -> None:
        """Send outside any session."""
        self._effects.envelopes.append(Envelope(self._incarnation, incarnation, 0, message))

    def _mismatch(self, info: NodeInfo) -> str | None:
        for name, revision in (
            ("the coordinator", self._revision),
            ("the other nodes", self._nodes_revision),
        ):
            differences = [
                f"{field} is {info.revision.get(field)} here and {value} on {name}"
                for field, value in revision.items()
                if info.revision.get(field) != value
            ]
            if differences:
                return "; ".join(differences)
        return None

    def _unused_id(self, wanted: str | None) -> str:
        taken = {member.id for member in self.members.values()}
        numbered = (f"node-{number}" for number in itertools.count())
        return next(name for name in itertools.chain([wanted], numbered) if name and name not in taken)


def _flaw_in(name: str | None) -> str | None:
    """An id goes into logs and terminals as it is."""
    if name and not (name.isprintable() and len(name) <= LONGEST_ID):
        return f"--node-id must be at most {LONGEST_ID} printable characters"
    return None
