"""One node's membership with one coordinator, as either end sees it.

Messages are numbered. A repeat is dropped, and a gap ends the session: the node drops its sequences and
joins again, and they continue elsewhere. So while a session lasts, every message arrives once and in order.
"""

from dataclasses import dataclass

from splitserve.protocol.messages import Control, Envelope

HEARTBEAT_S = 0.25


class SessionBrokenError(Exception):
    """A message of the session was lost."""


@dataclass(slots=True)
class Session:
    local: str
    remote: str
    heard_at: float
    sent: int = 0
    received: int = 0

    def wrap(self, message: Control) -> Envelope:
        self.sent += 1
        return Envelope(self.local, self.remote, self.sent, message)

    def accept(self, envelope: Envelope, now: float) -> bool:
        """Whether this is the session's next message."""
        if (envelope.sender, envelope.receiver) != (self.remote, self.local):
            return False
        if envelope.serial <= self.received:
            return False
        if envelope.serial != self.received + 1:
            raise SessionBrokenError(f"message {self.received + 1} from {self.remote} was lost")
        self.received += 1
        self.heard_at = now
        return True


def incarnation_of(process: str, joins: int) -> str:
    return f"{process}.{joins}"


def process_of(incarnation: str) -> str:
    return incarnation.partition(".")[0]
