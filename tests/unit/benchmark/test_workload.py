import math
import random

import numpy as np
import pytest

from splitserve.benchmark.options import BenchOptions
from splitserve.benchmark.workload import Workload, bench_trace
from splitserve.traces.timing import arrival_times


@pytest.mark.parametrize("burstiness", [0.25, 1, 4, math.inf])
def test_arrivals_have_the_rate_and_the_spread_asked_for(burstiness):
    gaps = np.diff(arrival_times(20_001, 5, burstiness, random.Random(0)))
    assert gaps.mean() == pytest.approx(0.2)
    assert gaps.std() / gaps.mean() == pytest.approx(burstiness**-0.5, rel=0.05, abs=1e-6)


def test_a_lone_request_is_due_at_once():
    assert arrival_times(1, 5, 1, random.Random(0)) == [0]


def test_text_has_its_exact_length_and_shares_only_the_prefix(tokenizer):
    options = BenchOptions(
        text_prompts=True, num_prompts=400, random_input_len=20, random_range_ratio=0.5, random_prefix_len=7
    )
    workload, trace = Workload(options, tokenizer), bench_trace(options, tokenizer)
    requests = [*workload.warm_up(trace), *workload.requests(trace)]
    encoded = [tokenizer.encode(request.prompt).ids for request in requests]
    assert list(map(len, encoded)) == [request.prompt_tokens for request in requests]
    assert set(map(len, encoded)) == set(range(17, 38))
    assert len({tuple(ids[:7]) for ids in encoded}) == 1
    assert len({ids[7] for ids in encoded}) == 401


def test_a_seed_repeats_everything_and_no_seed_changes_only_the_prompts(tokenizer):
    def timed(seed):
        options = BenchOptions(seed=seed, request_rate=2, random_input_len=20, random_range_ratio=0.5)
        return list(Workload(options, tokenizer).requests(bench_trace(options, tokenizer)))

    seeded, fresh = timed(0), timed(None)
    assert seeded == timed(0)
    assert [request[1:] for request in seeded] == [request[1:] for request in fresh]
    assert not any(a.prompt == b.prompt for a, b in zip(fresh, timed(None), strict=True))
