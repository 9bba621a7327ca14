"""Admission, priorities and background traffic, on a virtual clock."""

import pytest

from splitserve.coordinator.errors import OverloadedError
from splitserve.coordinator.metrics.description import describe_cluster
from splitserve.coordinator.metrics.observations import Ended, OutOfReach
from splitserve.coordinator.routing.margins import SafetyMargin
from splitserve.core.request import Request
from splitserve.core.sampling_params import SamplingParams
from splitserve.core.slo import Slo
from support.simulated.loads import CHAT, OUTPUT_HEAVY, PROMPT_HEAVY, SLO
from support.simulated.virtual import fresh, poisson, virtual
from support.simulator.world import World

BACKGROUND, URGENT = {"priority": 1}, {"priority": -1}


def met(outcomes):
    return sum(outcome.meets(SLO) for outcome in outcomes)


@pytest.mark.parametrize("mix", [CHAT, PROMPT_HEAVY, OUTPUT_HEAVY], ids=["chat", "prompts", "outputs"])
def test_at_three_times_capacity_those_admitted_meet_the_slo_and_goodput_holds(mix):
    peak, overloaded = (virtual("prefill", "decode").replay(poisson(mix, n, 40)) for n in (2, 6))
    admitted = [outcome for outcome in overloaded if not outcome.refused]
    assert len(admitted) < 0.6 * len(overloaded)
    assert met(admitted) >= 0.95 * len(admitted)
    assert met(overloaded) >= 0.9 * met(peak)


def test_a_light_load_is_never_refused():
    outcomes = virtual("prefill", "decode").replay(poisson(CHAT, 0.6, 90))
    assert met(outcomes) == len(outcomes) > 30


def test_without_an_slo_nothing_is_refused_before_the_queue_is_full():
    world = virtual("mixed", slo={}, max_queued_requests=20)
    refused = [world.submit(fresh(512)).refused for _ in range(25)]
    assert refused == [False] * 22 + [True] * 3


def test_a_refusal_names_its_cause_and_when_to_return():
    world = virtual("mixed")
    while not world.submit(fresh(400)).refused:
        pass
    params, prompt = SamplingParams(max_tokens=5, seed=0), fresh(800).request.prompt
    with pytest.raises(OverloadedError, match="Too many prompts are ahead") as refusal:
        world.cluster.submit(Request(prompt, params), world.clock.now)
    world.clock.run(refusal.value.retry_after_s + 0.5)
    assert 1 < refusal.value.retry_after_s < 5
    assert not world.submit(fresh(800)).refused


def test_decode_load_is_judged_as_it_will_be_at_the_handoff():
    """Nothing decodes yet when the burst comes, so the present load would let all of it in."""
    world = virtual("prefill", "prefill", "prefill", "decode", placement="split")
    outcomes = [world.submit(fresh(16, 300)) for _ in range(60)]
    world.finish()
    admitted = [outcome for outcome in outcomes if not outcome.refused]
    assert 15 < met(admitted) == len(admitted) < 30


def test_with_no_limit_on_the_first_token_requests_wait_for_their_pace():
    world = virtual("mixed", slo={"slo_tpot_ms": 40})
    outcomes = world.replay([fresh(16, 50) for _ in range(40)])
    assert all(outcome.meets(Slo(tpot_s=0.04)) for outcome in outcomes)


def test_a_request_s_own_limits_apply_where_the_server_has_none():
    world = virtual("mixed", slo={})
    paced = world.submit(fresh(16, 100, slo=Slo(tpot_s=0.04)))
    world.clock.run(0.2)
    others = [world.submit(fresh(1000)) for _ in range(2)]
    assert world.submit(fresh(slo=Slo(ttft_s=2))).refused
    world.finish()
    assert paced.tpot_s < 0.04
    assert all(outcome.finished for outcome in others)


@pytest.mark.parametrize("limits", [{"slo_ttft_ms": 100}, {"slo_tpot_ms": 2}], ids=["ttft", "tpot"])
def test_what_no_retry_could_help_is_served_unless_the_client_set_the_limit(limits):
    world = virtual("mixed", slo=limits)
    assert world.submit(fresh(slo=world.cluster.options.slo)).refused
    outcomes = world.replay([fresh(200, 50) for _ in range(8)])
    assert all(outcome.finished for outcome in outcomes)
    assert max(outcome.first_at for outcome in outcomes) < min(outcome.last_at for outcome in outcomes) + 3


@pytest.mark.parametrize("policy", ["priority", "fcfs"])
def test_an_urgent_request_overtakes_unless_the_operator_forbids_it(policy):
    world = virtual("mixed", slo={}, scheduling_policy=policy)
    outcomes = world.replay([*(fresh(400) for _ in range(8)), fresh(400, **URGENT)])
    place = sorted(outcomes, key=lambda outcome: outcome.first_at).index(outcomes[-1])
    assert place == (0 if policy == "priority" else 8)


def test_an_urgent_request_is_admitted_past_a_backlog_but_not_past_its_own_kind():
    world = virtual("mixed")
    while not world.submit(fresh(300)).refused:
        pass
    assert [world.submit(fresh(300, **URGENT)).refused for _ in range(5)] == [False] * 2 + [True] * 3


@pytest.mark.parametrize("roles", [("mixed", "mixed"), ("prefill", "decode")], ids=str)
def test_background_traffic_fills_spare_capacity_and_costs_the_others_nothing(roles):
    world = virtual(*roles)
    backlog = [world.submit(fresh(240, 64, **BACKGROUND)) for _ in range(150)]
    outcomes = world.replay(poisson(CHAT, 0.8, 60))
    assert met(outcomes) >= 0.95 * len(outcomes)
    assert all(outcome.finished for outcome in backlog)
    assert sum(outcome.last_at < 60 for outcome in backlog) > 0.7 * len(outcomes)


def test_background_traffic_does_not_starve_under_overload():
    world = virtual("mixed", "mixed")
    backlog = [fresh(240, 64, 10, **BACKGROUND) for _ in range(20)]
    outcomes = world.replay(sorted([*poisson(CHAT, 8, 90), *backlog], key=lambda arrival: arrival.at_s))
    waited = [outcome for outcome in outcomes if outcome.sent_at == pytest.approx(10.25)]
    assert len(waited) == 20
    assert 5 <= sum(outcome.last_at < 90 for outcome in waited) < 20


def test_a_full_background_queue_refuses_only_its_own_kind():
    world = virtual("mixed", max_queued_requests=5)
    assert [world.submit(fresh(600, **BACKGROUND)).refused for _ in range(9)].count(True) == 2
    outcome = world.submit(fresh())
    world.finish()
    assert outcome.meets(SLO)


def test_the_margin_rises_with_misses_and_fades():
    margin = SafetyMargin(1.1, 2.0, 95)
    for _ in range(100):
        margin.observe(missed=True)
    assert margin.factor == 2.0
    margin.fade(600)
    assert margin.factor == pytest.approx(1.1, abs=0.01)


def test_a_limit_that_was_out_of_reach_counts_as_missed():
    world = World(slo_ttft_ms=1)
    world.start("mixed")
    world.submit([1, 2, 3])
    world.submit([3, 2, 1], **BACKGROUND)
    world.settle()
    ends = [each for each in world.cluster.effects.observations if isinstance(each, Ended)]
    assert {(end.missed, end.background) for end in ends} == {(("ttft",), False), (None, True)}
    assert world.cluster.effects.observations.count(OutOfReach("ttft", own=False)) == 1


@pytest.mark.parametrize("limit", ["ttft", "tpot", "itl"])
def test_a_client_s_impossible_limit_is_named_and_not_worth_retrying(limit):
    world, slo = virtual("mixed"), Slo(**{f"{limit}_s": 0.001})
    with pytest.raises(OverloadedError, match=f"x-llm-d-slo-{limit}-ms") as refusal:
        world.cluster.submit(Request([1, 2, 3], SamplingParams(seed=0), slo=slo), world.clock.now)
    assert not refusal.value.worth_retrying
    assert OutOfReach(limit, own=True) in world.cluster.effects.observations


@pytest.mark.parametrize(
    ("slo", "own", "gigabytes_per_s"),
    [
        ({}, Slo(itl_s=0.02), 5),
        ({}, Slo(tpot_s=0.02), 0.01),
        ({"slo_itl_ms": 20}, Slo(), 5),
        ({"slo_ttft_ms": 3000, "slo_itl_ms": 250}, Slo(), 0.01),
    ],
)
def test_a_request_that_every_handoff_would_stall_is_served_and_blocks_nobody(slo, own, gigabytes_per_s):
    link = {"gigabytes_per_s": gigabytes_per_s}
    world = virtual("prefill", "decode", slo=slo, node=link, placement="split")
    outcomes = [world.submit(fresh(slo=own)), world.submit(fresh())]
    world.clock.run(10)
    assert [outcome.finished for outcome in outcomes] == [True, True]


def test_a_handoff_that_would_stall_is_avoided_where_it_can_be():
    world = virtual("prefill", "decode", node={"gigabytes_per_s": 0.01})
    assert met(world.replay([fresh(at_s=0.1 * n) for n in range(4)])) == 4


def test_a_pace_that_needs_an_empty_node_is_refused_rather_than_holding_up_the_queue():
    world = virtual("mixed")
    streams = [fresh(16, 300, 2.0 * n) for n in range(40)]
    demanding = fresh(16, 20, 41, slo=Slo(ttft_s=20, tpot_s=0.02))
    outcomes = world.replay(sorted([*streams, demanding], key=lambda arrival: arrival.at_s))
    assert (met(outcomes), outcomes[21].refused) == (40, True)


def test_requests_that_a_full_queue_refuses_are_still_demand():
    worlds = [virtual("mixed", slo={}, max_queued_requests=most) for most in (1, 100)]
    for world in worlds:
        for _ in range(50):
            world.submit(fresh(512))
    bounded, unbounded = (describe_cluster(world.cluster)["demand"] for world in worlds)
    assert bounded == unbounded
