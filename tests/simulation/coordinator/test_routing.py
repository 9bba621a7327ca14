"""Routing by cache and by predicted latency, on a virtual clock."""

import pytest

from splitserve.coordinator.options import ClusterOptions
from splitserve.core.cost_model import CostModel
from splitserve.simulation.virtual.cluster import Arrival, VirtualCluster
from splitserve.simulation.virtual.fast_forward import WORD
from splitserve.simulation.virtual.node import NodeSpec
from support.simulated.loads import ONE_CORE, SLO
from support.simulated.virtual import computed, fresh, members, virtual
from support.simulator.setups import each_transport
from support.simulator.world import World

SPLIT = ("prefill", "prefill", "decode", "decode")


def reuse_in_chats(world, chats=7):
    counts = [0, 0]

    def turn(history, left):
        prompt = history + fresh(100).request.prompt

        def on_end():
            counts[0] += outcome.cached_tokens
            counts[1] += len(history)
            if left > 1:
                world.clock.after(0.1 * left, lambda: turn(prompt + [WORD.id] * 96, left - 1))

        outcome = world.submit(Arrival.of(0, prompt, 96), on_end)

    for chat in range(chats):
        world.clock.after(2 * chat, lambda: turn([], 5))
    world.clock.run(200)
    assert counts[1] == chats * 196 * (1 + 2 + 3 + 4)
    return counts[0] / counts[1]


@pytest.mark.parametrize("roles", [SPLIT, ("mixed",) * 4], ids=["split", "mixed"])
def test_later_turns_are_not_computed_again(roles):
    assert reuse_in_chats(virtual(*roles, slo={})) >= 0.95
    assert reuse_in_chats(virtual(*roles, slo={}, router_mode="round-robin")) < 0.8


def test_later_turns_are_not_computed_again_under_adaptive_placement():
    assert reuse_in_chats(virtual(*SPLIT)) >= 0.95


def test_history_is_computed_again_where_that_is_quicker_than_its_link():
    world = virtual(*SPLIT, slo={}, node={"gigabytes_per_s": 0.002})
    reuse_in_chats(world, chats=2)
    assert world.cluster.dispatcher.history_fetches == 0


def test_a_popular_prefix_does_not_pile_everything_on_one_node():
    world, shared = virtual("mixed", "mixed", slo={}), fresh(64).request.prompt
    world.replay([Arrival.of(0, [*shared, 3], 20)])
    world.replay([Arrival.of(0, shared + fresh().request.prompt, 20) for _ in range(10)])
    assert min(computed(world)) >= 800


def test_the_faster_node_gets_more():
    costs = CostModel(*(3 * term for term in ONE_CORE.terms)), ONE_CORE
    world = VirtualCluster([NodeSpec("mixed", {1: cost}, 2048, 1, 1.0) for cost in costs], ClusterOptions())
    world.replay([fresh(at_s=0.4 * n) for n in range(30)])
    assert computed(world)[1] > 2 * computed(world)[0]


def test_a_decode_node_reads_within_its_slack_when_prefill_is_backed_up():
    world = virtual("prefill", "decode")
    streams = [world.submit(fresh(16, 200)) for _ in range(6)]
    world.clock.run(1)
    before = computed(world)[1]
    prompts = world.replay([fresh(400) for _ in range(3)])
    assert computed(world)[1] - before == 400
    assert all(outcome.meets(SLO) for outcome in streams + prompts)


def test_an_idle_prefill_node_keeps_what_decode_has_no_time_for():
    adaptive, split = virtual("prefill", "decode"), virtual("prefill", "decode", placement="split")
    load = [fresh(16, 200, 0.05 * n) for n in range(40)]
    assert all(outcome.meets(SLO) for outcome in adaptive.replay(load))
    assert sum(outcome.refused for outcome in split.replay(load)) > 10
    assert computed(split)[1] == 0
    assert members(adaptive)[0].role == "prefill"


def test_the_index_follows_evictions_resets_and_a_lost_message():
    world = World()
    (node,) = world.start("mixed", blocks=8)
    for token in range(4):
        world.submit([token] * 9)
        world.settle()
    world.check_agreement()
    node.cut_off = True
    world.submit([1, 2] * 5)
    world.clock.run(0.3)
    node.cut_off = False
    world.settle()
    world.check_agreement()
    (member,), index = world.cluster.registry.ready(), world.fleet.index
    assert (member.rejoined, len(index._keys[member])) == (True, node.pool.cached)
    world.cluster.forget_caches()
    world.check_agreement()
    assert index._holders == {}


@each_transport
@pytest.mark.parametrize("fault", [None, "holder", "reader", "link", "cancel", "cache"])
def test_a_fetch_of_history_gives_the_right_tokens_whatever_fails(transport, fault):
    world = World(transport=transport)
    prefill, decode = world.start("prefill", "decode", blocks=128)
    history = []
    for _ in range(2):  # the second turn opens the link
        client = world.submit([*history, 1, 2, 3], 60)
        world.settle()
        history = client.asked.prompt + [token for token, _ in client.output]
    before, client = prefill.scheduler.prompt_tokens_computed, world.submit([*history, 1, 2, 3])
    assert [attempt.then is not None for attempt in world.cluster.dispatcher.attempts.values()] == [True]
    if fault in ("holder", "reader"):
        world.on_exit(decode if fault == "holder" else prefill)
    elif fault == "cancel":
        world.cancel(client)
    elif fault == "cache":
        decode.pool.reset_cache()
    world.links_cut = fault == "link"
    world.clock.run(3)
    world.links_cut = False
    world.settle()
    assert client.ending == ("cancelled" if fault == "cancel" else "length")
    if fault is None:
        assert prefill.scheduler.prompt_tokens_computed - before == 5


def test_a_large_cluster_uses_every_node_finds_a_prefix_and_keeps_to_a_rare_role():
    world = virtual("prefill", *["decode"] * 69, slo={}, node={"blocks": 16, "max_num_seqs": 1})
    load = [fresh(4, 200) for _ in range(69)]
    outcomes = world.replay(load)
    assert max(outcome.first_at for outcome in outcomes) < min(outcome.last_at for outcome in outcomes)
    assert computed(world)[1:] == [0] * 69
    world, arrival = virtual(*["mixed"] * 70, slo={}, node={"blocks": 64}), fresh(100, 2)
    assert [world.replay([arrival])[0].cached_tokens for _ in range(4)] == [0, 96, 96, 96]
