"""Launching a step before the last one is read, on a fake device that runs each step late."""

from hypothesis import given, settings
from hypothesis import strategies as st

from splitserve.core.cache.block_pool import BlockPool
from splitserve.core.cost_model import CostModel
from splitserve.core.request import Request
from splitserve.core.sampling_params import SamplingParams
from splitserve.core.scheduler import Scheduler
from splitserve.core.sequence import Sequence
from splitserve.core.stepping import OverlappedStepper
from splitserve.decode_node.policy import DecodePolicy
from support.simulated.fake_model import VOCABULARY, FakeRunner, expected_output


class Bench:
    def __init__(self, blocks=8, max_tokens=16):
        self.pool = BlockPool(blocks, 2)
        policy = DecodePolicy.mixed(CostModel(1e-3, 1e-6, 1e-9))
        self.scheduler = Scheduler(self.pool, policy, max_num_seqs=8, max_tokens=max_tokens)
        self.stepper = OverlappedStepper(FakeRunner(blocks, 2), self.scheduler)
        self.outputs, self.by_id = {}, {}

    def add(self, prompt, **params):
        number = len(self.outputs)
        sequence = Sequence(number, number, Request(prompt, SamplingParams(seed=number, **params)))
        self.scheduler.add(sequence)
        self.outputs[sequence], self.by_id[number] = [], sequence
        return sequence

    def turn(self):
        chunks = self.scheduler.plan().chunks
        assert chunks or self.stepper.in_flight, "the scheduler is stuck"
        for output in self.stepper.run(chunks):
            for attempt, _, token, _ in self.scheduler.record(*output):
                self.outputs[self.by_id[attempt]].append((token.id, token.logprob))
        return [(start, stop) for _, start, stop in chunks]


def test_each_step_is_launched_before_the_last_is_read_and_none_past_the_limit():
    bench = Bench()
    sequence = bench.add([1, 2, 3], max_tokens=3)
    turns = [(bench.turn(), sequence.output_len) for _ in range(4)]
    assert turns == [([(0, 3)], 0), ([(3, 4)], 1), ([(4, 5)], 2), ([], 3)]


def test_blocks_outlive_a_step_whose_sequence_was_cancelled():
    bench = Bench()
    sequence = bench.add([1, 2, 3])
    bench.turn()
    bench.scheduler.remove(sequence)
    assert bench.pool.available == 6
    bench.turn()
    assert (bench.pool.free, bench.outputs[sequence]) == (8, [])


def test_blocks_outlive_a_step_launched_past_a_stop_token():
    bench = Bench()
    sequence = bench.add([1, 2], stop_token_ids=range(VOCABULARY))
    assert [bench.turn(), bench.turn()] == [[(0, 2)], [(2, 3)]]
    assert (bench.scheduler.sequences, bench.pool.available) == ([], 6)
    bench.turn()
    assert (sequence.output_len, bench.pool.available) == (1, 8)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(
    requests=st.lists(
        st.tuples(st.lists(st.integers(0, 1), min_size=1, max_size=8), st.integers(1, 8), st.booleans()),
        max_size=10,
    ),
    blocks=st.integers(8, 14),
    max_tokens=st.integers(1, 12),
)
def test_overlap_changes_no_token(requests, blocks, max_tokens):
    bench = Bench(blocks, max_tokens)
    for prompt, count, stops in requests:
        bench.add(prompt, max_tokens=count, stop_token_ids=[0] if stops else [])
        bench.turn()
    while bench.scheduler.sequences or bench.stepper.in_flight:
        bench.turn()
    for sequence, output in bench.outputs.items():
        assert output == expected_output(sequence.tokens[: sequence.prompt_len], sequence.params)
    assert bench.pool.available == blocks
