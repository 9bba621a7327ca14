"""The bytes that a process holds for its clients, and who loses them when there are too many."""

import time
from collections import OrderedDict
from collections.abc import Callable


class Reservation:
    """One holder's part of a budget. Until `keep` or `release`, the budget may call `revoke`."""

    def __init__(self, budget: "ByteBudget", revoke: Callable[[], None]) -> None:
        self.size = 0
        self.since = time.monotonic()
        self._budget = budget
        budget.revocable[self] = revoke

    def grow(self, size: int) -> None:
        self.size += size
        self._budget.held += size

    def keep(self) -> None:
        self._budget.revocable.pop(self, None)

    def release(self) -> None:
        self.keep()
        self.grow(-self.size)


class ByteBudget:
    def __init__(self) -> None:
        self.held = 0
        self.revocable: OrderedDict[Reservation, Callable[[], None]] = OrderedDict()

    def trim(self, limit: int, claimant: Reservation, patience_s: float) -> bool:
        """Revoke older reservations than the claimant's, oldest first. Whether that has made room for it."""
        while self.held > limit and self.revocable:
            oldest, revoke = next(iter(self.revocable.items()))
            if oldest is claimant or time.monotonic() - oldest.since < patience_s:
                break
            oldest.release()
            revoke()
        return self.held <= limit
