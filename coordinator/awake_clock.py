"""The coordinator's time."""

import time


class AwakeClock:
    """Seconds during which this process ran. It must be read more often than every `longest_gap_s`.

    What nodes send while the process is stopped is still in the kernel's buffers when it wakes, so by the
    wall clock every one of them has been silent.
    """

    def __init__(self, longest_gap_s: float) -> None:
        self._longest_gap_s = longest_gap_s
        self._now = self._read_at = time.monotonic()

    def now(self) -> float:
        earlier, self._read_at = self._read_at, time.monotonic()
        self._now += min(self._read_at - earlier, self._longest_gap_s)
        return self._now
