"""When requests arrive."""

import math
import random
from collections.abc import Iterable
from dataclasses import replace
from itertools import accumulate

from splitserve.traces.trace import Trace, TraceRequest


def arrival_times(count: int, rate: float, burstiness: float, rng: random.Random) -> list[float]:
    """Gaps are gamma-distributed with shape `burstiness`, and scaled so that their mean is just 1 / rate."""
    if math.isinf(rate):
        return [0.0] * count
    gaps = [1.0 if math.isinf(burstiness) else rng.gammavariate(burstiness, 1) for _ in range(count - 1)]
    total = sum(gaps)
    scale = len(gaps) / rate / total if total else 0.0
    return [time * scale for time in accumulate(gaps, initial=0.0)]


def with_drawn_times(trace: Trace, rate: float, burstiness: float = 1.0, seed: int | None = None) -> Trace:
    rng = random.Random(f"arrivals {seed or 0}")
    return _with_times(trace, arrival_times(len(trace.requests), rate, burstiness, rng))


def stretched(trace: Trace, factor: float) -> Trace:
    return trace if factor == 1 else _with_times(trace, (request.at_s * factor for request in trace.requests))


def _with_times(trace: Trace, times: Iterable[float]) -> Trace:
    pairs = zip(times, trace.requests, strict=True)
    return replace(trace, requests=[TraceRequest(at_s, *request[1:]) for at_s, request in pairs])
