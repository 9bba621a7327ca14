"""The CPU time that traffic takes in a cluster's coordinator and API processes, which have a core each."""

import bisect
import math
import statistics
from itertools import accumulate
from typing import NamedTuple, Self

import numpy as np

from splitserve.simulation.run import Run
from splitserve.simulation.virtual.cluster import Outcome
from splitserve.traces.trace import Trace

MOST_LOAD = 0.6
"""Of its core. The rest is for bursts, and for processors slower than the one that was measured."""

_BUSIEST_S = 10.0
_SHORTEST_ANSWER_S = 1e-3


class _Costs(NamedTuple):
    """Microseconds, from `python -m scripts.measure capacity`."""

    request: float
    prompt_token: float
    output_token: float
    step: float
    node_second: float


_COORDINATOR = _Costs(request=1800, prompt_token=0.49, output_token=6.6, step=253, node_second=2310)
_API = _Costs(request=2580, prompt_token=1.6, output_token=40, step=166, node_second=250)


class Traffic(NamedTuple):
    """Each is a rate, for all clusters together."""

    requests: float
    prompt_tokens: float
    output_tokens: float

    @classmethod
    def at_peak(cls, trace: Trace, run: Run) -> Self:
        """Requests count as they arrive in `trace`, and output tokens as `run` gave them.

        Work that may wait for the first token is spread over that wait. With no limit on it, the wait is
        the longest that the nodes caused.
        """
        answered = [outcome for outcome in run.outcomes if outcome.output_tokens]
        wait_s = run.slo.ttft_s or max((outcome.ttft_s for outcome in answered), default=0)
        seconds = _BUSIEST_S if run.slo.max_step_s else max(_BUSIEST_S, wait_s)
        return cls.arriving(trace, wait_s)._replace(output_tokens=_most_tokens(answered, seconds) / seconds)

    @classmethod
    def arriving(cls, trace: Trace, wait_s: float) -> Self:
        """The requests and prompts of the busiest stretch, if each may wait that long."""
        requests, times = trace.requests, [request.at_s for request in trace.requests]
        seconds = max(_BUSIEST_S, wait_s)
        before = list(accumulate((_cores(_COORDINATOR, 1, r.prompt_tokens) for r in requests), initial=0.0))
        windows = ((first, bisect.bisect_right(times, at_s + seconds)) for first, at_s in enumerate(times))
        busiest = requests[slice(*max(windows, key=lambda ends: before[ends[1]] - before[ends[0]]))]
        return cls(len(busiest) / seconds, sum(r.prompt_tokens for r in busiest) / seconds, 0)

    @classmethod
    def steady(cls, trace: Trace) -> Self:
        """If the trace went on at its mean rate."""
        prompt = statistics.fmean(request.prompt_tokens for request in trace.requests)
        output = statistics.fmean(request.output_tokens for request in trace.requests)
        return cls(trace.rate, trace.rate * prompt, trace.rate * output)


class CpuLoad(NamedTuple):
    """In cores, for one cluster."""

    coordinator: float
    api: float

    @classmethod
    def of(cls, traffic: Traffic, clusters: int = 1, nodes: int = 0, steps_per_s: float = 0) -> Self:
        """Each cluster has `nodes`, and each of those runs `steps_per_s` while it has work."""
        share = Traffic(*(rate / clusters for rate in traffic))
        steps = min(nodes * steps_per_s, share.output_tokens)  # only a step with tokens is reported
        return cls(*(_cores(costs, *share, steps, nodes) for costs in (_COORDINATOR, _API)))

    @property
    def coordinators(self) -> int:
        """How many it would take to carry this one's load, with headroom."""
        return math.ceil(self.coordinator / MOST_LOAD)

    @property
    def api_server_count(self) -> int:
        return math.ceil(self.api / MOST_LOAD)

    def describe(self) -> dict[str, float]:
        return {
            "coordinator_load": self.coordinator,
            "api_server_count": self.api_server_count,
            "api_server_load": self.api / self.api_server_count,
        }


def _most_tokens(answered: list[Outcome], seconds: float) -> float:
    """In any stretch of that length, if each answer came at an even pace."""
    if not answered:
        return 0
    first, last, tokens = np.array([(o.first_at, o.last_at, o.output_tokens) for o in answered]).T
    last = np.maximum(last, first + _SHORTEST_ANSWER_S)
    times, paces = np.concatenate([first, last]), tokens / (last - first)
    order = np.argsort(times, kind="stable")
    times, rates = times[order], np.cumsum(np.concatenate([paces, -paces])[order])
    so_far = np.concatenate([[0], np.cumsum(rates[:-1] * np.diff(times))])
    starts = np.concatenate([times, times - seconds])
    return float(np.max(np.interp(starts + seconds, times, so_far) - np.interp(starts, times, so_far)))


def _cores(costs: _Costs, *rates: float) -> float:
    """`rates` are in the order of `costs`, and those left out are 0."""
    return 1e-6 * sum(cost * rate for cost, rate in zip(costs, rates, strict=False))
