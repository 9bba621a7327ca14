"""Counts in buckets. prometheus_client's own histogram takes a lock and scans its bounds for every value."""

import itertools
import math
from bisect import bisect_left
from collections.abc import Iterable

from prometheus_client.utils import floatToGoString

GAP_BOUNDS_S = (
    *(0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75),
    *(1, 2.5, 5, 7.5, 10, 20, 40, 80),
)
WAIT_BOUNDS_S = (
    *(0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 1.5, 2, 2.5, 5, 7.5, 10, 15, 20),
    *(30, 40, 60, 80, 160, 320, 640, 2560),
)
TOKEN_BOUNDS = tuple(digit * 10**power for power in range(6) for digit in (1, 2, 5))


class Histogram:
    def __init__(self, bounds: Iterable[float], *limits: float | None) -> None:
        """Each limit is a bound too, so that the share within it needs no interpolation."""
        self._bounds = sorted({float(bound) for bound in (*bounds, *limits) if bound})
        self._counts = [0] * (len(self._bounds) + 1)
        self.sum = 0.0

    def add(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self.sum += value

    def add_all(self, values: list[float]) -> None:
        bounds, counts = self._bounds, self._counts
        for value in values:
            counts[bisect_left(bounds, value)] += 1
        self.sum += sum(values)

    def buckets(self) -> list[tuple[str, float]]:
        """Each `le`, and how many values were no more than it."""
        names = map(floatToGoString, (*self._bounds, math.inf))
        return list(zip(names, itertools.accumulate(self._counts), strict=True))
