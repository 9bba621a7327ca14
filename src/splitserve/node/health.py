"""What a node's step loop shows of itself, for probes that another thread answers."""

import time
from collections.abc import Callable

from splitserve.protocol.messages import Envelope, Heartbeat, Join, Welcome

STARTUP, READY, LIVE = "/startup", "/ready", "/live"

_PATIENCE_UNTIL_WELCOMED_S = 10.0


class Health:
    """The loop writes, and the probes read. Each probe gives the reason that it fails, or None."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._turned_at: float | None = None
        self._patience_s = _PATIENCE_UNTIL_WELCOMED_S
        self._member = False
        self._leaving = False

    @property
    def probes(self) -> dict[str, Callable[[], str | None]]:
        return {STARTUP: self.why_not_started, READY: self.why_not_ready, LIVE: self.why_not_live}

    def on_turn(self) -> None:
        self._turned_at = self._clock()

    def on_leaving(self) -> None:
        self._leaving = True

    def on_message(self, envelope: Envelope) -> None:
        """Of either direction. A node sends heartbeats only as a member, and joins only when it is none."""
        match envelope.message:
            case Heartbeat():
                self._member = True
            case Join():
                self._member = False
            case Welcome(timeout_s=timeout_s):
                self._patience_s = timeout_s

    def why_not_started(self) -> str | None:
        return "it has not loaded its model yet" if self._turned_at is None else None

    def why_not_live(self) -> str | None:
        """An idle loop turns with every heartbeat, whether or not there is a coordinator to hear it."""
        still_s = 0.0 if self._turned_at is None else self._clock() - self._turned_at
        return f"its step loop has stood still for {still_s:.0f} s" if still_s > self._patience_s else None

    def why_not_ready(self) -> str | None:
        if reason := self.why_not_started() or self.why_not_live():
            return reason
        if self._leaving:
            return "it is draining"
        return None if self._member else "it is not a member of a cluster"
