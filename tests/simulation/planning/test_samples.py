"""The parts of a trace that a plan searches on."""

from collections import Counter

import pytest

from splitserve.simulation.samples import shortened, thinned
from splitserve.traces.load import load_trace
from splitserve.traces.options import TraceOptions


def workload(name, count):
    return load_trace(TraceOptions(workload=name, request_rate=50), None, count)


def test_a_thinned_trace_has_its_share_of_the_work_over_the_whole_time():
    whole = workload("code-qa", 4000)
    part = thinned(whole, 0.25)
    for name in ("prompt_tokens", "output_tokens"):
        has, had = (sum(getattr(request, name) for request in trace.requests) for trace in (part, whole))
        assert has == pytest.approx(had / 4, rel=0.02)
    assert part.requests[-1].at_s == pytest.approx(whole.requests[-1].at_s, rel=0.01)


def test_thinning_keeps_a_conversation_whole():
    whole = workload("multi-turn", 2000)
    had, has = (Counter(r.prefix[1] for r in trace.requests) for trace in (whole, thinned(whole, 0.25)))
    assert len(has) == pytest.approx(len(had) / 4, abs=1)
    assert max(has.values()) > 1
    assert all(turns == had[opening] for opening, turns in has.items())


def test_a_shortened_trace_keeps_its_rate_and_its_order():
    whole = workload("code-qa", 4000)
    part = shortened(whole, 1000)
    times = [request.at_s for request in part.requests]
    assert (len(times), times[0], times) == (1000, 0, sorted(times))
    assert part.rate == pytest.approx(whole.rate, rel=0.03)
    assert shortened(whole, 3500) is whole
