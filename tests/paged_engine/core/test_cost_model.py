import pytest

from paged_engine.core.cost_model import CostModel
from paged_engine.core.step import Chunk


@pytest.mark.parametrize("start", [0, 100, 8000])
def test_tokens_within_is_the_most_that_fit(start):
    cost = CostModel(0.01, 0.001, 1e-6)
    count = cost.tokens_within(start, 0.3)
    assert cost.chunk_seconds(start, start + count) <= 0.3 < cost.chunk_seconds(start, start + count + 1)


def test_a_wrong_first_estimate_converges_on_the_measured_steps():
    truth, cost = CostModel(0.01, 0.002, 1e-6), CostModel(0.03, 0.0005, 3e-7)
    steps = [[Chunk(None, 0, 1)], [Chunk(None, 0, 128)], [Chunk(None, 4000, 4064)]]
    for step in steps * 300:
        cost.observe(step, truth.seconds(step))
    for step in steps:
        assert cost.seconds(step) == pytest.approx(truth.seconds(step), rel=0.05)


def test_one_long_pause_moves_the_estimate_little():
    cost, step = CostModel(0.01, 0.001, 1e-6), [Chunk(None, 0, 16)]
    before = cost.seconds(step)
    cost.observe(step, 60)
    assert cost.seconds(step) < 1.25 * before
