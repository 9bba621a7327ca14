"""Shorter runs that stand for a long trace, and attainment at other rates."""

import math
from collections.abc import Callable
from dataclasses import replace

from splitserve.tuning.simulation.deployment import Deployment
from splitserve.tuning.simulation.run import run_trace
from splitserve.tuning.simulation.scenario import Scenario
from splitserve.tuning.traces.load import at_rate
from splitserve.tuning.traces.trace import Trace

_FEWEST, _MOST = 1500, 5000
_SECONDS = 30
_RATE_FACTORS = (0.5, 0.75, 1, 1.25, 1.5, 2, 3, 5, 8)
_ALWAYS_UP_TO = 3
"""Higher rates are tried only while the SLO still holds, to find where it stops."""


def busiest_stretch(trace: Trace) -> Trace:
    """The run of requests that brings most tokens a second: half a minute's, within 1,500 to 5,000."""
    requests = trace.requests
    count = int(min(max(trace.rate * _SECONDS, _FEWEST), _MOST))
    if len(requests) <= 1.5 * count:
        return trace
    totals = [0]
    for request in requests:
        totals.append(totals[-1] + request.prompt_tokens + request.output_tokens)

    def tokens_per_s(start: int) -> float:
        span_s = requests[start + count - 1].at_s - requests[start].at_s
        return (totals[start + count] - totals[start]) / max(span_s, 1e-9)

    first = max(range(0, len(requests) - count + 1, count // 10), key=tokens_per_s)
    began = requests[first].at_s
    return replace(trace, requests=[r._replace(at_s=r.at_s - began) for r in requests[first : first + count]])


def attainment_by_rate(
    deployment: Deployment, scenario: Scenario, on_request: Callable[[], object]
) -> list[dict[str, float]]:
    """On the busiest stretch. It stops after the first rate at which half of the requests miss."""
    stretch, curve = busiest_stretch(scenario.trace), []
    for factor in _RATE_FACTORS if scenario.slo and math.isfinite(stretch.rate) else ():
        rate = factor * stretch.rate
        run = run_trace(deployment, scenario, at_rate(stretch, rate), on_request=on_request)
        curve.append({"request_rate": rate, "load": factor, "attainment": run.attainment})
        missed = 100 * run.attainment < scenario.options.slo_percentile
        if (run.attainment < 0.5 and factor >= 1) or (missed and factor >= _ALWAYS_UP_TO):
            break
    return curve
