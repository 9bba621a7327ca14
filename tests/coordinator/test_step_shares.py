"""The many sequences of one request take turns, so that they stall no other stream and silence no node."""

import itertools
from types import SimpleNamespace

import pytest

from coordinator.terms import Terms
from decode_node.policy import DecodePolicy
from paged_engine.core.block_pool import BlockPool
from paged_engine.core.cost_model import CostModel
from paged_engine.core.policy import MIXED_STEP_S
from paged_engine.core.sampling_params import SamplingParams
from paged_engine.core.scheduler import Scheduler
from paged_engine.core.sequence import Sequence, Token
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


@pytest.mark.parametrize(("count", "length"), [(128, 1), (1, 500)], ids=["choices", "a prompt"])
def test_a_stream_that_waits_for_its_mask_still_keeps_the_step_short(count, length):
    policy, params = DecodePolicy.mixed(CostModel(0.01, 0.002, 0)), SamplingParams()
    masks = SimpleNamespace(is_ready=lambda sequence: not sequence.output_len)
    scheduler = Scheduler(BlockPool(256, 16), policy, max_num_seqs=256, max_tokens=512, readiness=masks)
    scheduler.add(Sequence(0, 0, params, [1], 1))
    scheduler.complete(scheduler.plan().chunks, [Token(1)])
    for number in range(1, count + 1):
        scheduler.add(Sequence(number, number, params, [1] * length, length, group=7))
    assert SHARE_S / 2 < policy.seconds(scheduler.plan().chunks) <= MIXED_STEP_S
