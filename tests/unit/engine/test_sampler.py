"""Sampling from parameters to tokens, on each back end."""

import math
import random
from collections import Counter

import pytest
import torch

from splitserve.core.request import Request
from splitserve.core.sampling_params import SamplingParams
from splitserve.core.sequence import Sequence
from splitserve.engine.sampling.sampler import sample
from splitserve.kernels.cpu.backend import CpuKernels
from splitserve.kernels.reference import ReferenceKernels


@pytest.fixture(scope="module")
def cpu():
    kernels = CpuKernels(2)
    yield kernels
    kernels.close()


@pytest.fixture(params=["cpu", "reference"])
def kernels(request, cpu):
    return cpu if request.param == "cpu" else ReferenceKernels()


def sequence(prompt=(0,), output=(), choice=0, **params):
    return Sequence(0, 0, Request(list(prompt), SamplingParams(**params)), choice, [*prompt, *output])


def draw(kernels, logits, sequences):
    return sample(kernels, torch.as_tensor(logits).float().expand(len(sequences), -1), sequences)


def greedy(kernels, logits, **settings):
    return draw(kernels, logits, [sequence(temperature=0, **settings)])[0].id


def assert_follows(tokens, weights):
    counts = Counter(token.id for token in tokens)
    assert set(counts) == {index for index, weight in enumerate(weights) if weight}
    for index, count in counts.items():
        expected = len(tokens) * weights[index] / sum(weights)
        assert abs(count - expected) < 4.5 * math.sqrt(expected)


WEIGHTS = [4, 30, 1, 20, 10, 35]


@pytest.mark.parametrize(
    ("params", "weights"),
    [
        ({}, WEIGHTS),
        ({"temperature": 2}, [math.sqrt(weight) for weight in WEIGHTS]),
        ({"top_k": 3}, [0, 30, 0, 20, 0, 35]),
        ({"top_p": 0.9}, [0, 30, 0, 20, 10, 35]),
        ({"min_p": 0.1}, [4, 30, 0, 20, 10, 35]),
        ({"top_k": 3, "top_p": 0.7}, [0, 30, 0, 0, 0, 35]),
        ({"temperature": 0.5, "min_p": 0.1}, [0, 900, 0, 400, 0, 1225]),
        ({"logit_bias": {2: math.log(50), 5: -100}}, [4, 30, 50, 20, 10, 0]),
    ],
)
def test_tokens_follow_the_filtered_distribution(cpu, params, weights):
    sequences = [sequence(seed=seed, **params) for seed in range(6000)]
    assert_follows(draw(cpu, torch.tensor(WEIGHTS).log(), sequences), weights)


@pytest.mark.parametrize(
    "vary",
    [
        lambda n: sequence(seed=n << 32),
        lambda n: sequence(seed=-1 - n),
        lambda n: sequence(seed=0, choice=n),
        lambda n: sequence(seed=0, prompt=[0] * (n + 1)),
    ],
)
def test_each_part_of_the_key_gives_fresh_noise(cpu, vary):
    assert_follows(draw(cpu, [0] * 20, [vary(n) for n in range(2000)]), [1] * 20)


def test_the_cpu_draws_the_tokens_of_the_reference(cpu):
    rng = random.Random(0)
    torch.manual_seed(0)
    for vocabulary in (1, 15, 16, 259, 5003):
        sequences = [
            sequence(
                prompt=rng.choices(range(vocabulary), k=9),
                output=rng.choices(range(vocabulary), k=rng.randrange(30)),
                choice=rng.randrange(3),
                seed=rng.randrange(-(2**63), 2**64),
                temperature=rng.choice([0, 0.3, 1, 1, 5]),
                top_k=rng.choice([0, -1, 2, 40, 4000]),
                top_p=rng.choice([1, 1, 0.3, 0.95]),
                min_p=rng.choice([0, 0, 0.02, 1]),
                repetition_penalty=rng.choice([1, 0.7, 1.5]),
                frequency_penalty=rng.choice([0, -0.5, 1]),
                logprobs=rng.choice([None, 0, 1, 20]),
            )
            for _ in range(100)
        ]
        logits = torch.randn(100, vocabulary) * 3
        expected = sample(ReferenceKernels(), logits, sequences)
        for ours, theirs in zip(sample(cpu, logits, sequences), expected, strict=True):
            assert ours.id == theirs.id
            assert ours.logprob == pytest.approx(theirs.logprob, abs=1e-5)
            assert list(dict(ours.top_logprobs)) == list(dict(theirs.top_logprobs))
            assert dict(ours.top_logprobs) == pytest.approx(dict(theirs.top_logprobs), abs=1e-5)


@pytest.mark.parametrize(
    "params",
    [{"temperature": 0}, {"temperature": 1e-7}, {"temperature": 1e-40}, {"top_p": 1e-9}, {"top_k": 1}],
)
def test_tiny_values_are_greedy_and_ties_go_to_the_lowest_id(kernels, params):
    logits = [0.0] * 17 + [0.1] * 30
    assert {token.id for token in draw(kernels, logits, [sequence(seed=n, **params) for n in range(20)])} == {
        17
    }


def test_penalties(kernels):
    assert greedy(kernels, [3, 2], prompt=[0], repetition_penalty=1.6) == 1
    assert greedy(kernels, [3, 2], prompt=[0, 0, 0], repetition_penalty=1.4) == 0
    assert greedy(kernels, [-2, -3], prompt=[0], repetition_penalty=1.6) == 1
    assert greedy(kernels, [3, 2], prompt=[0], presence_penalty=2, frequency_penalty=2) == 0
    assert greedy(kernels, [3, 2], output=[0], presence_penalty=1.1) == 1
    assert greedy(kernels, [3, 2], output=[0, 0], presence_penalty=0.6) == 0
    assert greedy(kernels, [3, 2], output=[0], frequency_penalty=0.6) == 0
    assert greedy(kernels, [3, 2], output=[0, 0], frequency_penalty=0.6) == 1


def test_min_tokens_masks_the_stop_ids_until_it_is_reached(kernels):
    settings = {"min_tokens": 2, "stop_token_ids": [0, 2**31 - 1], "logit_bias": {0: 100, 99: 100}}
    assert greedy(kernels, [3, 2], output=[1], **settings) == 1
    assert greedy(kernels, [3, 2], output=[1, 1], **settings) == 0


def test_logprobs_come_from_the_unfiltered_model(kernels):
    settings = sequence(temperature=0.1, top_k=1, logit_bias={2: 100}, logprobs=2)
    [token] = draw(kernels, torch.tensor(WEIGHTS).log(), [settings])
    assert (token.id, token.logprob) == (2, pytest.approx(math.log(0.01)))
    assert token.top_logprobs == ((5, pytest.approx(math.log(0.35))), (1, pytest.approx(math.log(0.3))))


@pytest.mark.parametrize(
    "logits",
    [[math.nan] * 19, [-math.inf] * 19, [math.inf, math.nan, -math.inf, 1, 3e38], [0, 0, 0], [5, -5, 0]],
)
def test_extreme_values_still_give_valid_tokens(kernels, logits):
    extremes = [
        {},
        {"repetition_penalty": 1e-40},
        {"repetition_penalty": 1e38},
        {"repetition_penalty": 1e300},
        {"min_tokens": 9, "stop_token_ids": range(19)},
        {"top_k": 2**31 - 1, "min_p": 1e-300},
        {"top_k": 2, "top_p": 0.999999999},
        {"top_p": 0.5, "min_p": 1},
        {"top_p": 0.9999999, "top_k": 2, "min_tokens": 9, "stop_token_ids": range(1, 19)},
    ]
    sequences = [
        sequence(prompt=[0, 1, 2], seed=2**64 - 1, logprobs=20, temperature=temperature, **params)
        for params in extremes
        for temperature in (0, 1e-5, 1, 1e300)
    ]
    for token in draw(kernels, logits, sequences):
        assert 0 <= token.id < len(logits)
        assert sorted(dict(token.top_logprobs)) == list(range(len(logits)))
        assert all(
            -math.inf < logprob <= 0 for logprob in [token.logprob, *dict(token.top_logprobs).values()]
        )
