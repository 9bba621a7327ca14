"""How much worse than its forecast a request is taken to fare, learnt from those that were near a limit."""

_STEP = 0.04


class Margin:
    """It rises with each miss, and falls with each success so that misses settle at half of those allowed."""

    def __init__(self, first: float, most: float, percentile: float) -> None:
        self.factor = first
        self._most = most
        self._miss_rate = (1 - percentile / 100) / 2

    def observe(self, *, missed: bool) -> None:
        self.factor = min(max(self.factor + _STEP * (missed - self._miss_rate), 1.0), self._most)
