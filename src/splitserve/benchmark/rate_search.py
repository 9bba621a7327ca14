"""The search for the highest rate that meets an SLO: double or halve until it is bracketed, then bisect."""

import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Literal

from splitserve.benchmark.metrics import meets
from splitserve.benchmark.records import Reply
from splitserve.traces.load import at_rate
from splitserve.traces.trace import Trace

Ending = Literal["tolerance", "max_trials", "too_few_requests", "missed_when_idle"]


@dataclass(frozen=True)
class SloTarget:
    limits_ms: Mapping[str, float]
    percentile: float

    def allows(self, missing: Sequence[Reply], sent: int) -> bool:
        """Whether the misses among these replies are few enough for a load of `sent` requests."""
        misses = sum(not meets(reply, self.limits_ms) for reply in missing)
        return round(100 * (sent - misses) / sent, 9) >= self.percentile


@dataclass(frozen=True)
class Trial:
    trace: Trace
    replies: list[Reply]
    met: bool


async def search(
    trace: Trace,
    run: Callable[[Trace], Awaitable[Trial]],
    target: SloTarget,
    tolerance_percent: float,
    max_trials: int,
) -> tuple[list[Trial], Ending]:
    trials: list[Trial] = []
    met, missed = 0.0, math.inf
    rate = trace.rate if math.isfinite(trace.rate) else 1.0
    while len(trials) < max_trials:
        trial = await run(at_rate(trace, rate))
        trials.append(trial)
        met, missed = (rate, missed) if trial.met else (met, rate)
        if missed == math.inf:
            if _all_at_once(trial):
                return trials, "too_few_requests"
            rate *= 2
        elif not met:
            if not target.allows(_alone(trial.replies), len(trial.replies)):
                return trials, "missed_when_idle"
            rate /= 2
        elif missed <= met * (1 + tolerance_percent / 100):
            return trials, "tolerance"
        else:
            rate = math.sqrt(met * missed)
    return trials, "max_trials"


def _all_at_once(trial: Trial) -> bool:
    """The last request was due before a usual one had its first token, so a higher rate changes little."""
    waits = [reply.ttft for reply in trial.replies if reply.arrivals]
    return trial.trace.requests[-1].at_s < median(waits)


def _alone(replies: Sequence[Reply]) -> list[Reply]:
    """Those that overlapped no other. A 429 that is alone may be a limit on the rate, so it says nothing."""
    alone, busy_until = [], -math.inf
    starts = [*(reply.sent for reply in replies[1:]), math.inf]
    for reply, next_start in zip(replies, starts, strict=True):
        if busy_until <= reply.sent and reply.ended <= next_start and not reply.rejected:
            alone.append(reply)
        busy_until = max(busy_until, reply.ended)
    return alone
