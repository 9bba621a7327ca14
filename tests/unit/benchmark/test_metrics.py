import json

import pytest

from splitserve.benchmark.metrics import details, meets, summarise
from splitserve.benchmark.records import Failure, Reply

STEADY = Reply(0.0, 2.0, [0.5, 1.0, 1.5, 2.0], prompt_tokens=10, output_tokens=4)
STALLED = Reply(1.0, 4.0, [2.5, 2.625, 2.75, 4.0], prompt_tokens=30, output_tokens=4, cached_tokens=16)
BROKEN = Reply(4.0, 8.0, [7.0], prompt_tokens=99, output_tokens=1, failure=Failure("cut off", "early"))


def test_every_figure_of_a_small_run():
    result = summarise([STEADY, STALLED, BROKEN], [90, 99.9], {"itl": 500})
    expected = {
        "duration": 8,
        "completed": 2,
        "failed": 1,
        "total_input_tokens": 40,
        "total_cached_tokens": 16,
        "total_output_tokens": 8,
        "request_throughput": 0.25,
        "request_goodput": 0.125,
        "slo_attainment": 1 / 3,
        "output_throughput": 1,
        "total_token_throughput": 6,
        "max_output_tokens_per_s": 4,
        "max_concurrent_requests": 2,
        "mean_ttft_ms": 1000,
        "std_ttft_ms": 500,
        "p90_ttft_ms": 1400,
        "p99.9_ttft_ms": 1499,
        "mean_ttst_ms": 312.5,
        "max_tpot_ms": 500,
        "median_itl_ms": 500,
        "p90_itl_ms": 875,
        "max_itl_ms": 1250,
        "median_e2el_ms": 2500,
    }
    assert {key: result[key] for key in expected} == pytest.approx(expected)
    assert result["failures"] == [{"reason": "cut off", "count": 1, "example": "early"}]


def test_only_the_itl_limit_sees_a_stall():
    assert meets(STALLED, {"tpot": 500, "ttft": 1500, "e2el": 3000, "ttst": 125})
    assert not meets(STALLED, {"tpot": 500, "itl": 1249})
    assert not meets(BROKEN, {"ttft": 1e9})


def test_bundling_tokens_does_not_flatter_tpot():
    assert Reply(0.0, 8.0, [4.0, 8.0], output_tokens=8).tpot == 1.0
    whole = summarise([Reply(0.0, 8.0, [8.0], output_tokens=8)], [99], {})
    assert (whole["mean_tpot_ms"], whole["mean_itl_ms"], whole["tokens_per_chunk"]) == (None, None, 8)


def test_a_run_with_no_success_has_nulls_not_zeros():
    replies = [Reply(0.0, 1.0, failure=Failure("HTTP 500", ""))]
    result = json.loads(json.dumps(summarise(replies, [99], {}) | details(replies), allow_nan=False))
    assert (result["p99_ttft_ms"], result["request_goodput"], result["ttfts"]) == (None, None, [None])
