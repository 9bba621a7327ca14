"""A coordinator, a prefill node and a decode node, started one by one as separate processes."""

import contextlib
import itertools
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from splitserve.launch.local_server import free_port
from support.answers import answer_alone, join_chunks, random_prompt
from support.cluster.processes import Command, fill_pools_with_nan
from support.engine.tiny_models import EOS_ID, TOKENIZER_SIZE

B = 16
BLOCK_BYTES = 2 * 2 * 2 * 16 * B * 2  # layers, KV heads, K and V, head size, tokens, bytes
PREFILL_BLOCKS = 16


@pytest.fixture(scope="module", params=["shm", "zmq"])
def started(request, tiny_model):
    port = free_port()
    flags = [
        "--served-model-name=m",
        "--port=0",
        f"--control-port={port}",
        "--min-nodes=2",
        "--device=cpu",
        "--threads=1",
    ]
    with contextlib.ExitStack() as stack:
        coordinator = stack.enter_context(
            Command("coordinator", tiny_model, *flags, "--transport", request.param)
        )
        for hash_seed, (role, blocks) in enumerate((("prefill", PREFILL_BLOCKS), ("decode", 512)), 1):
            flags = [
                f"--role={role}",
                f"--coordinator=127.0.0.1:{port}",
                f"--num-gpu-blocks-override={blocks}",
            ]
            stack.enter_context(Command("node", *flags, env={"PYTHONHASHSEED": str(hash_seed)}))
        client = coordinator.wait_until_ready()
        assert [link["transport"] for link in client.cluster()["links"]] == [request.param]
        fill_pools_with_nan(client)
        yield client, itertools.count()


@pytest.fixture
def client(started):
    client, _ = started
    yield client
    client.wait_until_clean()
    assert client.node("decode")["prompt_tokens_computed"] == 0


@pytest.fixture
def fresh(started):
    """Makes prompts that no node has seen."""
    return lambda length: random_prompt(length, next(started[1]))


@pytest.mark.parametrize("on_prefill", ["none", "part", "all"])
@pytest.mark.parametrize("on_decode", ["none", "part", "all"])
def test_block_edges(client, fresh, alone, on_prefill, on_decode):
    for length in (1, B - 1, B, B + 1, 2 * B, 2 * B + 1):
        prompt = fresh(length)
        known = {"none": 0, "part": length // 2, "all": length}
        if known[on_decode]:
            client.create(prompt[: known[on_decode]], max_tokens=2)
            client.create(fresh(PREFILL_BLOCKS * B - 1), max_tokens=1)  # fills the prefill node's whole pool
        if known[on_prefill]:
            client.create(prompt[: known[on_prefill]], max_tokens=1)  # never reaches the decode node
        received = client.node("decode")["kv_bytes_received"]

        reply = client.create(prompt)

        assert join_chunks([reply]) == answer_alone(alone, prompt)
        assert reply.usage.prompt_tokens_details.cached_tokens == min(known[on_prefill], length - 1) // B * B
        lacking = -(-length // B) - known[on_decode] // B
        assert client.node("decode")["kv_bytes_received"] - received == lacking * BLOCK_BYTES


def test_a_transfer_is_not_a_cache_hit(client, fresh):
    prompt = fresh(3 * B + 5)
    assert [client.create(prompt).usage.prompt_tokens_details.cached_tokens for _ in range(2)] == [0, 3 * B]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "case", ["eos", "stop id", "half a stop", "half an emoji", "one token", "two tokens"]
)
def test_the_first_token_takes_no_side_path(client, fresh, alone, case, stream):
    letter, emoji = (alone.generate(text, use_tqdm=False)[0].prompt_token_ids[0] for text in "H🦔")
    settings, tokens = {
        "eos": ({"logit_bias": {EOS_ID: 100}, "ignore_eos": False}, 1),
        "stop id": ({"logit_bias": {letter: 100}, "stop_token_ids": [letter]}, 1),
        "half a stop": ({"logit_bias": {letter: 100}, "stop": "HH"}, 2),
        "half an emoji": ({"logit_bias": {emoji: 100}, "max_tokens": 3}, 3),
        "one token": ({"max_tokens": 1}, 1),
        "two tokens": ({"max_tokens": 2}, 2),
    }[case]
    prompt = fresh(20)
    answer = (
        join_chunks(client.create(prompt, stream=True, **settings))
        if stream
        else client.answer(prompt, **settings)
    )
    assert answer == answer_alone(alone, prompt, **settings)
    assert len(answer.token_ids) == tokens


def test_a_seeded_request_is_the_same_among_unseeded_ones(client, fresh, alone):
    prompt, settings = fresh(30), {"max_tokens": 60, "frequency_penalty": 1.5}
    others = [client.create(prompt, stream=True, seed=None, max_tokens=100) for _ in range(4)]
    assert client.answer(prompt, **settings) == answer_alone(alone, prompt, **settings)
    assert len({join_chunks(other).text for other in others}) == 4


def test_a_prompt_that_fits_the_model_but_not_the_smallest_pool(client, fresh, alone):
    with pytest.raises(openai.BadRequestError, match=f"maximum context length is {PREFILL_BLOCKS * B}"):
        client.create(fresh(PREFILL_BLOCKS * B + 1))
    prompt = fresh(PREFILL_BLOCKS * B - 3)
    assert client.answer(prompt) == answer_alone(alone, prompt, max_tokens=3)


def test_one_request_id_for_two_prompts(client, fresh, alone):
    prompts, headers = [fresh(40), fresh(40)], {"X-Request-Id": "same"}
    with ThreadPoolExecutor(2) as pool:
        answers = list(
            pool.map(lambda prompt: client.answer(prompt, max_tokens=100, headers=headers), prompts)
        )
    assert answers == [answer_alone(alone, prompt, max_tokens=100) for prompt in prompts]


@pytest.mark.parametrize("tiny", [{"temperature": 1e-7}, {"temperature": 1e-40}, {"top_p": 1e-9}], ids=str)
def test_tiny_values_are_greedy(client, fresh, alone, tiny):
    prompt = fresh(20)
    assert client.answer(prompt, **tiny) == answer_alone(alone, prompt, temperature=0)


def test_a_padding_id_is_never_sampled(client, fresh):
    assert max(client.answer(fresh(5), temperature=50, max_tokens=250).token_ids) < TOKENIZER_SIZE


def test_bad_requests_leave_a_live_stream_alone(client, fresh, alone):
    prompt = fresh(10)
    live = client.create(prompt, stream=True, max_tokens=240)
    for bad in (
        {"prompt": ""},
        {"prompt": [10**6]},
        {"prompt": [5], "temperature": -1},
        {"prompt": "\ud800"},
    ):
        with client.send_and_keep_open(**bad) as link:
            assert link.recv(64).startswith(b"HTTP/1.1 400")
    assert join_chunks(live) == answer_alone(alone, prompt, max_tokens=240)
