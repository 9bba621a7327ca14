"""Confidence intervals for the change in a statistic between two runs."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Values = NDArray[np.float64]
Statistic = Callable[[Values], Any]
"""From samples, one a row, to one figure a row."""

_RESAMPLES = 2000
_VALUES_AT_ONCE = 1 << 20


def resampled(values: Values, statistic: Statistic, seed: int) -> Values:
    """The statistic of each resample. Runs of equal length that are given one seed are resampled in pairs."""
    return np.concatenate([statistic(values[rows]) for rows in _blocks(len(values), seed)])


def interval(figures: Values, confidence_percent: float) -> list[float]:
    tail = (100 - confidence_percent) / 2
    return [float(bound) for bound in np.percentile(figures, [tail, 100 - tail])]


def _blocks(count: int, seed: int) -> Iterator[NDArray[np.int64]]:
    """Neighbouring requests wait in the same queue, so they are drawn in runs, which wrap around the end."""
    rng, length = np.random.default_rng(seed), max(int(count**0.5) // 2, 1)
    step = max(_VALUES_AT_ONCE // count, 1)
    for done in range(0, _RESAMPLES, step):
        rows = min(step, _RESAMPLES - done)
        starts = rng.integers(count, size=(rows, -(-count // length), 1))
        yield (starts + np.arange(length)).reshape(rows, -1)[:, :count] % count
