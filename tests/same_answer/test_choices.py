"""Several choices from one reading of their prompt, and who may share a cached prefix."""

import contextlib

import pytest

from splitserve import LLM, SamplingParams
from splitserve.engine.offline_engine import OfflineEngine
from splitserve.models.checkpoint.checkpoint import Checkpoint
from splitserve.options import EngineOptions
from support.answers import USUAL, join_chunks, random_prompt
from support.cluster.threaded_cluster import threaded_cluster


@pytest.fixture(scope="module")
def split(tiny_model):
    """With no cache, so that only a fork can save computing a prompt again."""
    settings = {"enable_prefix_caching": False, "num_gpu_blocks_override": 256}
    with threaded_cluster(tiny_model, [("prefill", settings), ("decode", settings)]) as (client, nodes):
        yield client, nodes


@pytest.fixture(scope="module")
def unforked(tiny_model):
    """The oracle: each choice reads the whole prompt by itself."""
    options = EngineOptions(
        model=tiny_model, device="cpu", threads=1, num_gpu_blocks_override=64, enable_prefix_caching=False
    )
    with contextlib.closing(OfflineEngine(Checkpoint.open(options), options, print)) as engine:

        def choices(prompt, n, **settings):
            answers = []
            for choice in range(n):
                engine.add(prompt, SamplingParams(**USUAL | settings), choice)
                answers.append([])
                while engine.busy:
                    answers[-1] += [(token.id, token.logprob) for _, token in engine.step()]
            return answers

        yield choices


def pairs(reply):
    assert [choice.index for choice in reply.choices] == list(range(len(reply.choices)))
    return [list(zip(c.token_ids, c.logprobs.token_logprobs, strict=True)) for c in reply.choices]


def total(client, counter):
    client.wait_until_clean()
    return sum(node[counter] for node in client.cluster()["nodes"])


def test_choices_share_a_transfer(split, unforked):
    client, (_, decode) = split
    prompts = [random_prompt(100, 0), random_prompt(41, 1)]
    computed, received = total(client, "prompt_tokens_computed"), total(client, "kv_bytes_received")
    reply = client.create(prompts, n=3)
    # Only a prompt's last position is computed by each choice.
    assert total(client, "prompt_tokens_computed") - computed == 99 + 40 + 6
    assert total(client, "kv_bytes_received") - received == (7 + 3) * decode.memory.block_bytes
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (141, 72)
    assert pairs(reply) == unforked(prompts[0], 3) + unforked(prompts[1], 3)
    assert len({tuple(choice) for choice in pairs(reply)}) == 6

    chunks = list(client.create(prompts, n=3, stream=True))
    for choice in reply.choices:
        streamed = join_chunks(chunk for chunk in chunks if chunk.choices[0].index == choice.index)
        assert (streamed.token_ids, streamed.text) == (choice.token_ids, choice.text)

    generated = total(client, "tokens_generated")
    with client.create(prompts, n=3, stream=True, max_tokens=900) as stream:
        next(stream)
    assert total(client, "tokens_generated") - generated < 6 * 900


@pytest.mark.parametrize("length", [1, 2, 16, 17, 18, 33])
@pytest.mark.parametrize("max_tokens", [1, 20])
def test_choices_at_block_edges(split, unforked, length, max_tokens):
    prompt, settings = random_prompt(length, length), {"max_tokens": max_tokens, "repetition_penalty": 1.3}
    assert pairs(split[0].create(prompt, n=3, **settings)) == unforked(prompt, 3, **settings)


def test_one_choice_ending_leaves_the_others(split, unforked):
    prompt = random_prompt(20, 0)
    expected = unforked(prompt, 3)
    stop = expected[0][0][0]
    reply = split[0].create(prompt, n=3, stop_token_ids=[stop])
    assert [choice.finish_reason for choice in reply.choices] == ["stop", "length", "length"]
    assert pairs(reply) == [expected[0][:1], *expected[1:]]


@pytest.mark.parametrize(
    "settings", [{}, {"async_scheduling": True}, {"num_gpu_blocks_override": 4}], ids=str
)
def test_offline_choices_even_with_no_room_for_their_tails(tiny_model, unforked, settings):
    prompt = random_prompt(40, 0)
    with LLM(tiny_model, device="cpu", threads=1, **{"num_gpu_blocks_override": 64} | settings) as llm:
        (result,) = llm.generate([prompt], SamplingParams(n=6, **USUAL), use_tqdm=False)
    assert [output.index for output in result.outputs] == list(range(6))
    assert [o.token_ids for o in result.outputs] == [[i for i, _ in c] for c in unforked(prompt, 6)]


def test_a_salt_isolates_the_cache_and_a_reset_empties_it(tiny_model):
    prompt = random_prompt(70, 0)
    with threaded_cluster(tiny_model, [("prefill", {}), ("decode", {})]) as (client, _):

        def cached(**settings):
            return client.create(prompt, **settings).usage.prompt_tokens_details.cached_tokens

        salts = (
            {},
            {"cache_salt": "a"},
            {"cache_salt": "b", "n": 2},
            {"cache_salt": "c", "prompt_logprobs": 0},
        )
        received = []
        for salt in salts:
            assert cached(**salt) == 0
            received.append(total(client, "kv_bytes_received"))
        assert received == [received[0] * count for count in (1, 2, 3, 4)]
        assert [cached(cache_salt=salt) for salt in (None, "a", "b", "c")] == [64] * 4
        assert client.post("/reset_prefix_cache") == 200
        assert cached() == 0
