"""What one client's own limits and priority may cost the others, on a virtual clock."""

from dataclasses import replace

import pytest

from splitserve.coordinator.routing.placement import Router
from splitserve.coordinator.routing.waiting import PRIORITY_S
from splitserve.core.cost_model import CostModel
from splitserve.core.slo import Slo
from splitserve.simulation.virtual.cluster import Arrival
from support.simulated.loads import CHAT, SLO
from support.simulated.virtual import fresh, members, poisson, virtual

TIGHT = [Slo(itl_s=0.04), Slo(tpot_s=0.02)]
tight_limits = pytest.mark.parametrize("own", TIGHT, ids=["itl", "tpot"])
server_limits = pytest.mark.parametrize(
    "slo", [{}, {"slo_tpot_ms": 100}, {"slo_ttft_ms": 3000, "slo_tpot_ms": 100}], ids=["none", "gaps", "both"]
)


@tight_limits
@pytest.mark.parametrize("slo", [{}, {"slo_tpot_ms": 100}], ids=["none", "gaps"])
@pytest.mark.parametrize("roles", [("mixed",), ("prefill", "decode")], ids=str)
def test_a_request_waits_for_its_own_pace_alone(own, slo, roles):
    world = virtual(*roles, slo=slo, placement="split")
    streams = [world.submit(fresh(16, 600)) for _ in range(4)]
    world.clock.run(1)
    demanding = world.submit(fresh(16, 20, slo=own))
    later = world.replay([fresh(16, 20, 0.5 * n) for n in range(6)])
    assert max(outcome.ttft_s for outcome in later) < 0.3
    assert demanding.first_at > min(stream.last_at for stream in streams)
    assert demanding.meets(own)


@tight_limits
@server_limits
def test_a_running_request_s_own_pace_keeps_nobody_out(own, slo):
    world = virtual("mixed", slo=slo)
    world.submit(fresh(16, 1500, slo=own))
    later = world.replay([fresh(16, 20, 1 + 0.2 * n) for n in range(6)])
    assert max(outcome.ttft_s for outcome in later) < 0.3


def test_others_spare_a_client_s_pace_where_that_costs_them_little():
    world = virtual("mixed", "mixed", slo={})
    paced = world.submit(fresh(16, 300, slo=TIGHT[1]))
    world.clock.run(0.5)
    for _ in range(2):
        world.submit(fresh(16, 100))
    assert sorted(member.load.sequences for member in members(world) if member.load.own_max_step_s) == [1]
    world.finish()
    assert paced.meets(TIGHT[1])


def test_a_client_s_pace_does_not_starve_prompts_on_its_node():
    """Here a step of decoding takes as long as 500 tokens of a prompt, as on a GPU."""
    node = {"costs": {1: CostModel(step_s=0.01, token_s=2e-5, pair_s=1e-9, sequence_s=2e-5, read_s=1e-8)}}

    def ttft_s(own):
        world = virtual("mixed", slo={}, node=node)
        world.submit(fresh(16, 1000, slo=own))
        return world.replay([fresh(2000, 1, 0.5)])[0].ttft_s

    assert ttft_s(Slo(itl_s=0.012)) < 2 * ttft_s(Slo())


def test_room_for_a_client_s_pace_is_not_taken_from_others():
    world = virtual("mixed", slo={}, node={"blocks": 64})
    for _ in range(2):
        world.submit(fresh(16, 900))
    world.clock.run(0.5)
    world.submit(fresh(16, 1000, slo=Slo(tpot_s=1)))
    assert world.replay([fresh(16, 20)])[0].ttft_s < 0.3


def test_those_set_aside_neither_fill_the_queue_nor_are_all_weighed_again(monkeypatch):
    world = virtual("mixed", slo={}, max_queued_requests=50)
    world.submit(fresh(16, 300))
    demanding = [world.submit(fresh(16, 2, slo=TIGHT[0])) for _ in range(51)]
    assert [outcome.refused for outcome in demanding] == [False] * 50 + [True]
    weighed, weigh = [], Router.weigh
    monkeypatch.setattr(Router, "weigh", lambda *arguments: weighed.append(1) or weigh(*arguments))
    assert not world.submit(fresh()).refused
    assert len(weighed) < 10
    world.finish()
    firsts = [outcome.first_at for outcome in demanding[:50]]
    assert firsts == sorted(firsts)


def test_one_set_aside_does_not_hold_up_another():
    world = virtual("mixed", slo={})
    stream, *crowd = world.submit(fresh(16, 1500)), *(world.submit(fresh(16, 30)) for _ in range(20))
    world.clock.run(1)
    tighter, looser = (world.submit(fresh(16, 20, slo=Slo(tpot_s=s))) for s in (0.02, 0.05))
    world.finish()
    assert min(each.last_at for each in crowd) <= looser.first_at < stream.last_at < tighter.first_at


@pytest.mark.parametrize(
    ("own", "arrival"),
    [
        (Slo(ttft_s=1e6), (1500, 2)),
        (Slo(ttft_s=1e6), (400, 2)),
        (Slo(ttft_s=1e6, tpot_s=1e6, itl_s=1e6), (8, 400)),
    ],
    ids=["long prompts", "many prompts", "many streams"],
)
def test_loose_limits_do_not_get_others_refused(own, arrival):
    def others_met(limits):
        world = virtual("mixed")
        patient = [world.submit(fresh(*arrival, slo=limits)) for _ in range(60)]
        outcomes = world.replay([fresh(100, 20, 5 + 3 * n) for n in range(25)])
        assert not limits or all(outcome.finished for outcome in patient)
        return sum(outcome.meets(SLO) for outcome in outcomes)

    assert others_met(own) >= others_met(Slo()) - 2 > 10


def test_a_client_s_misses_do_not_widen_the_margin_for_others():
    def admitted(misses):
        world = virtual("mixed")
        for _ in range(misses):
            world.submit(fresh(16, 1, slo=Slo(ttft_s=0.1), waited_s=0.2))
            world.finish()
        return sum(not world.submit(fresh(50, 2)).refused for _ in range(40))

    assert admitted(30) == admitted(0)


def test_no_priority_passes_a_request_that_has_waited_a_minute():
    world = virtual("mixed", slo={})
    flood = [fresh(400, 1, 0.8 * n, priority=-(10**9)) for n in range(200)]
    outcomes = world.replay([*flood[:20], fresh(400, 1, 16), *flood[20:]])
    passed_by = [outcome for outcome in outcomes if outcome.first_at < outcomes[20].first_at]
    assert PRIORITY_S < passed_by[-1].sent_at - outcomes[20].sent_at < 2 * PRIORITY_S


def test_urgent_levels_keep_their_order():
    world, levels = virtual("mixed", slo={}), (-1, -100, -2, -99)
    outcomes = world.replay([fresh(400, priority=level) for level in levels])
    assert sorted(levels, key=lambda level: outcomes[levels.index(level)].first_at) == sorted(levels)


@pytest.mark.parametrize("roles", [("mixed", "mixed"), ("prefill", "decode")], ids=str)
def test_limits_that_a_gateway_sets_on_every_request_hold_under_overload(roles):
    arrivals = [Arrival(at_s, replace(request, slo=SLO)) for at_s, request in poisson(CHAT, 4, 40)]
    outcomes = virtual(*roles, slo={}, placement="adaptive").replay(arrivals)
    admitted = [outcome for outcome in outcomes if not outcome.refused]
    assert sum(outcome.meets(SLO) for outcome in admitted) >= 0.95 * len(admitted) > 30
