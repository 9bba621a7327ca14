"""The many sequences of one request take turns, so that they stall no other stream and silence no node."""

import itertools

from coordinator.terms import Terms
from paged_engine.core.step_shares import SHARE_S
from tests.support.simulator.world import World


def crowded(**settings):
    world = World()
    world.start("mixed", blocks=8192, step_tokens=2048, max_num_seqs=2048, **settings)
    return world


def test_many_choices_leave_a_neighbour_its_pace():
    world, times = crowded(), []
    neighbour = world.submit([1, 2], max_tokens=60)
    world.wait(lambda: neighbour.output)
    choices = world.submit_choices([3, 2, 1], 4, Terms(group=1), n=128)
    for count in range(2, 61):
        world.wait(lambda count=count: len(neighbour.output) >= count)
        times.append(world.clock.now)
        lengths = [len(choice.output) for choice in choices]
        assert max(lengths) - min(lengths) <= 1
    assert max(b - a for a, b in itertools.pairwise(times)) < 2 * SHARE_S  # 128 of them take 0.26 s
    world.settle()
    assert {choice.ending for choice in choices} == {"length"}


def test_a_step_of_one_request_s_sequences_does_not_outlast_the_node_s_timeout():
    world = crowded(overlap=True)
    clients = [c for first in range(5) for c in world.submit_choices([first, 1], 3, Terms(group=1), n=128)]
    world.settle()
    assert {client.ending for client in clients} == {"length"}
    assert world.cluster.dispatcher.failovers == 0
