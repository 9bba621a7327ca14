"""A timer that can be put off cheaply."""

from asyncio import TimerHandle, get_running_loop
from collections.abc import Callable


class Deadline:
    def __init__(self) -> None:
        self._loop = get_running_loop()
        self._timer: TimerHandle | None = None
        self._due = 0.0

    def set(self, seconds: float, missed: Callable[[], None]) -> None:
        self.clear()
        self._due = self._loop.time() + seconds
        self._timer = self._loop.call_later(seconds, self._check, self._due, missed)

    def extend(self, seconds: float, *, within_s: float) -> None:
        self._due = min(self._due + seconds, self._loop.time() + within_s)

    def clear(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _check(self, was_due: float, missed: Callable[[], None]) -> None:
        if self._due > was_due:
            self.set(max(self._due - self._loop.time(), 0), missed)
        else:
            self._timer = None
            missed()
