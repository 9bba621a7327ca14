"""Roles and cores that follow the load, on a virtual clock."""

import pytest

from splitserve.coordinator.metrics.description import describe_cluster
from splitserve.coordinator.options import ClusterOptions
from splitserve.core.cost_model import CostModel
from splitserve.simulation.virtual.cluster import VirtualCluster
from splitserve.simulation.virtual.node import NodeSpec
from support.simulated.loads import CHAT, LIMITS, ONE_CORE, OUTPUT_HEAVY, PROMPT_HEAVY, SLO
from support.simulated.virtual import computed, fresh, members, poisson, virtual
from support.simulator.world import World

HALVES = ("prefill",) * 3 + ("decode",) * 3


def roles(world):
    return [member.role for member in members(world)]


def sharing(speedup, **settings):
    return {"costs": {1: ONE_CORE, 2: CostModel(*(term / speedup for term in ONE_CORE.terms))}, **settings}


def test_roles_follow_the_mix_and_each_keeps_a_node():
    world = virtual(*HALVES)
    world.replay(poisson(PROMPT_HEAVY, 4.5, 40))
    assert roles(world).count("prefill") == 5
    world.replay(poisson(OUTPUT_HEAVY, 4.5, 50))
    assert roles(world).count("prefill") == 2


@pytest.mark.parametrize("nodes", [0.5, 4.5], ids=["light", "heavy"])
def test_a_steady_mix_does_not_flap(nodes):
    world = virtual(*HALVES)
    world.replay(poisson(CHAT, nodes, 100))
    assert world.cluster.roles.switches == (nodes > 1)


def test_split_placement_switches_nothing_but_says_what_it_wants():
    world = virtual(*HALVES, placement="split")
    world.replay(poisson(PROMPT_HEAVY, 12, 45))
    wanted = describe_cluster(world.cluster)["nodes_wanted"]
    assert tuple(roles(world)) == HALVES
    assert 10 <= wanted["prefill"] <= 16
    assert wanted["decode"] == 1


def test_a_role_set_by_hand_stays_until_it_is_freed():
    world = virtual(*HALVES)
    for node in ("node-3", "node-4", "node-5"):
        world.cluster.set_role(node, "decode", world.clock.now)
    world.replay(poisson(PROMPT_HEAVY, 4.5, 25))
    assert tuple(roles(world)) == HALVES
    world.cluster.set_role("node-5", "auto", world.clock.now)
    world.replay(poisson(PROMPT_HEAVY, 4.5, 10))
    assert roles(world)[3:] == ["decode", "decode", "prefill"]


def test_roles_swap_under_a_live_stream_and_outlive_the_coordinator():
    world = World()
    first, second = world.start("prefill", "decode", blocks=64)
    client = world.submit([1, 2, 3], 40)
    world.wait(lambda: len(client.output) > 2)
    for member in world.cluster.registry.ready():
        world.cluster.set_role(member.id, "prefill" if member.role == "decode" else "decode", world.clock.now)
    world.settle()
    world.restart_coordinator()
    world.start()
    before = first.scheduler.tokens_generated
    world.submit([3, 2, 1], 10)
    world.settle()
    assert (client.ending, first.scheduler.tokens_generated - before) == ("length", 9)
    assert (second.role_policy.role, [m.pinned for m in world.cluster.registry.ready()]) == (
        "prefill",
        [True, True],
    )


def test_one_node_leads_where_cores_scale_well():
    world = virtual("prefill", "decode", node=sharing(1.9))
    outcomes = world.replay(poisson(CHAT, 1.2, 30))
    assert [(m.role, m.spare) for m in members(world)] == [("prefill", True), ("mixed", False)]
    assert computed(world)[0] == 0
    assert all(outcome.meets(SLO) for outcome in outcomes)
    world.cluster.set_role("node-0", "prefill", world.clock.now)
    assert [(m.role, m.spare) for m in members(world)] == [("prefill", False), ("decode", False)]


def test_nodes_that_disagree_about_their_cores_do_not_flap():
    """One that restarts times itself while the other is working."""
    speedups = {"prefill": 1.9, "decode": 1.0}
    specs = [NodeSpec(role, sharing(speedup)["costs"], 2048, 1, 5.0) for role, speedup in speedups.items()]
    world = VirtualCluster(specs, ClusterOptions(**LIMITS))
    world.clock.run(10)
    assert (roles(world), world.cluster.roles.switches) == (["mixed", "decode"], 1)


def test_a_spare_node_takes_what_the_lead_has_no_room_for():
    world = virtual("prefill", "decode", node=sharing(1.9, max_num_seqs=2))
    assert all(outcome.meets(SLO) for outcome in world.replay([fresh(100, 200) for _ in range(4)]))
    assert computed(world) == [200, 200]


def test_where_cores_scale_poorly_they_are_only_lent_while_idle():
    world = virtual("prefill", "decode", node=sharing(1.3))
    lone = world.submit(fresh(16, 300))
    world.clock.run(1)
    assert [member.threads for member in members(world)] == [1, 2]
    assert lone.tpot_s < ONE_CORE.step_s / 1.2
    world.submit(fresh(600))
    assert ([member.threads for member in members(world)], roles(world)) == ([1, 1], ["prefill", "decode"])


def test_split_placement_lends_nothing():
    world = virtual("prefill", "decode", node=sharing(1.9), placement="split")
    world.replay([fresh()])
    assert [(member.threads, member.spare) for member in members(world)] == [(1, False)] * 2
