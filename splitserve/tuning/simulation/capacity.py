"""The CPU time that traffic takes in a cluster's coordinator and API processes, which have a core each."""

import bisect
import math
from itertools import accumulate
from typing import NamedTuple, Self

from splitserve.tuning.traces.trace import Trace

MOST_LOAD = 0.6
"""Of its core. The rest is for bursts, and for processors slower than the one that was measured."""

_BUSIEST_S = 10.0
_SHORTEST_S = 1.0


class _Costs(NamedTuple):
    """Microseconds, from `python -m scripts.measure capacity`."""

    request: float
    prompt_token: float
    output_token: float
    step: float
    node_second: float


_COORDINATOR = _Costs(request=1520, prompt_token=0.49, output_token=4.4, step=183, node_second=1690)
_API = _Costs(request=1760, prompt_token=1.5, output_token=29, step=114, node_second=190)


class Traffic(NamedTuple):
    """Each is a rate, for all clusters together."""

    requests: float
    prompt_tokens: float
    output_tokens: float

    @classmethod
    def at_peak(cls, trace: Trace) -> Self:
        """That of the requests which arrive in the trace's busiest seconds."""
        requests, times = trace.requests, [request.at_s for request in trace.requests]
        seconds = min(max(times[-1], _SHORTEST_S), _BUSIEST_S)
        costs = (_cores(_COORDINATOR, 1, r.prompt_tokens, r.output_tokens) for r in requests)
        before = list(accumulate(costs, initial=0.0))
        windows = ((first, bisect.bisect_right(times, at_s + seconds)) for first, at_s in enumerate(times))
        busiest = requests[slice(*max(windows, key=lambda ends: before[ends[1]] - before[ends[0]]))]
        tokens = sum(r.prompt_tokens for r in busiest), sum(r.output_tokens for r in busiest)
        return cls(*(count / seconds for count in (len(busiest), *tokens)))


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


def _cores(costs: _Costs, *rates: float) -> float:
    """`rates` are in the order of `costs`, and those left out are 0."""
    return 1e-6 * sum(cost * rate for cost, rate in zip(costs, rates, strict=False))
