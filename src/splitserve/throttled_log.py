"""Warnings that a peer can cause at will."""

import logging
import math
import time

_QUIET_S = 10.0


class ThrottledLog:
    """Logs the first, and then one every few seconds with a count of those left out."""

    def __init__(self, log: logging.Logger) -> None:
        self._log = log
        self._logged_at = -math.inf
        self._left_out = 0

    def add(self, text: str) -> None:
        now = time.monotonic()
        if now - self._logged_at < _QUIET_S:
            self._left_out += 1
            return
        self._log.warning("%s%s", text, f" (and {self._left_out:,} more before it)" if self._left_out else "")
        self._logged_at, self._left_out = now, 0
