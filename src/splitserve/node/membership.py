"""A node's side of joining a coordinator, noticing that it is gone, and joining again."""

import logging
from dataclasses import replace

from splitserve.errors import SetupError
from splitserve.protocol.messages import (
    Assign,
    Control,
    Envelope,
    Evicted,
    FromNode,
    Join,
    NodeInfo,
    Refused,
    Weights,
    Welcome,
)
from splitserve.protocol.session import Session, SessionBrokenError, incarnation_of

log = logging.getLogger(__name__)


class Membership:
    def __init__(self, process: str, info: NodeInfo) -> None:
        self._process = process
        self.info = info
        self._joins = 1
        self._previous: str | None = None
        self._session: Session | None = None
        self._weights: Weights | None = None
        self.timeout_s = 0.0

    @property
    def joined(self) -> bool:
        return self._session is not None

    def receive(self, envelope: Envelope, now: float) -> Control | None:
        """The message, if it is the next one for this node. Raises `SessionBrokenError` when it is out."""
        message = envelope.message
        if envelope.receiver != self._incarnation:
            return None
        if isinstance(message, Refused):
            raise SetupError(f"The coordinator refused this node: {message.reason}")
        if isinstance(message, Evicted):
            raise SessionBrokenError("the coordinator does not count it as a member")
        if self._session is None and isinstance(message, Welcome):
            self._session = Session(self._incarnation, envelope.sender, now)
            self.timeout_s = message.timeout_s
            self.info = replace(self.info, name=self.info.name or message.node_id)
            log.info("joined as %s", message.node_id)
        if not (self._session and self._session.accept(envelope, now)):
            return None
        if isinstance(message, Assign):  # it keeps the role if it joins again
            self.info = replace(self.info, role=message.role, pinned=message.pinned)
        elif isinstance(message, Weights):
            self._weights = message
        return message

    def check(self, now: float) -> None:
        if self._session and now - self._session.heard_at > self.timeout_s:
            raise SessionBrokenError(f"the coordinator was silent for {self.timeout_s:g} s")

    def restart(self) -> None:
        """Take a new incarnation, so that nothing sent to or by the old one counts."""
        if self._session:
            self._previous = self._incarnation
        self._session = None
        self._joins += 1

    def join(self) -> Envelope:
        return Envelope(self._incarnation, "", 0, Join(self.info, self._previous, self._weights))

    def wrap(self, messages: list[FromNode]) -> list[Envelope]:
        """Messages outside a session concern nobody, and are dropped."""
        return [self._session.wrap(message) for message in messages] if self._session else []

    @property
    def _incarnation(self) -> str:
        return incarnation_of(self._process, self._joins)
