import pytest

from splitserve.core.slo import Slo
from splitserve.traces.load import at_rate, load_trace
from splitserve.traces.options import TraceOptions


def named(name, **options):
    return load_trace(TraceOptions(workload=name, **options))


@pytest.mark.parametrize(
    ("name", "shortest", "longest", "ttft_s"),
    [("support-chat", 700, 1200, 2), ("summarise", 3000, 6000, 10), ("code-qa", 800, 1000, 1.5)],
)
def test_a_workload_has_its_lengths_and_its_slo(name, shortest, longest, ttft_s):
    trace = named(name)
    prompts = [request.prompt_tokens for request in trace.requests]
    assert shortest <= min(prompts) < 1.05 * shortest < 0.95 * longest < max(prompts) <= longest
    assert (len(prompts), trace.rate, trace.slo) == (200, pytest.approx(1), Slo(ttft_s=ttft_s))


def test_a_seed_fixes_it_and_a_rate_changes_only_its_times():
    slow, fast = named("code-qa", seed=3), named("code-qa", seed=3, request_rate=8)
    assert slow == named("code-qa", seed=3) != named("code-qa", seed=4)
    assert [request[1:] for request in slow.requests] == [request[1:] for request in fast.requests]
    times = [request.at_s for request in fast.requests]
    assert [request.at_s for request in at_rate(slow, 8).requests] == pytest.approx(times)
    assert at_rate(named("code-qa", request_rate=float("inf")), 8).rate == pytest.approx(8)


@pytest.mark.parametrize("scale", [1, 0.13])
def test_each_turn_of_a_chat_starts_with_the_one_before(scale):
    latest, follow_ups = {}, 0
    for index, request in enumerate(named("multi-turn", input_scale=scale).requests):
        assert sum(segment.tokens for segment in request.prefix) == request.prompt_tokens
        chat = request.prefix[1].id
        if chat in latest:
            earlier_index, earlier = latest[chat]
            assert request.prefix[:-2] == earlier.prefix
            assert index - earlier_index == 25
            follow_ups += 1
        latest[chat] = index, request
    assert follow_ups > 120
