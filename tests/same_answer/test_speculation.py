"""Speculation on real kernels. `test_any_serving.py` and the fault simulator run it among all else."""

import json
import urllib.request

import pytest

import splitserve
from splitserve import LLM, SamplingParams
from splitserve.errors import SetupError
from splitserve.models.checkpoint.checkpoint import Checkpoint
from splitserve.node.machine import NodeMachine
from splitserve.options import EngineOptions
from splitserve.process.offer import merge_offer, offered_options
from splitserve.protocol.messages import Offer
from support.answers import GUIDED, USUAL, answer_alone, join_chunks, random_prompt
from support.forked import after_ten_tokens, forked_node
from support.processes import serve
from support.threaded_cluster import ThreadedCoordinator, threaded_cluster
from support.tiny_models import TOKENIZER_SIZE, write_tiny_llama

SMALL = {"device": "cpu", "threads": 1, "num_gpu_blocks_override": 24}
PROMPT = random_prompt(37, 0)
each_method = pytest.mark.parametrize("method", ["ngram", "draft"])


def flag_for(config):
    return f"--speculative-config={json.dumps(config)}"


def outputs(llm, prompts, **settings):
    results = llm.generate(prompts, SamplingParams(**USUAL | {"max_tokens": 60} | settings), use_tqdm=False)
    return [(result.prompt_logprobs, result.outputs) for result in results]


@each_method
def test_grammars_penalties_stops_logprobs_and_choices_are_unchanged(tiny_model, speculation, alone, method):
    # The last has ids that the draft model has no rows for.
    prompts = [PROMPT, random_prompt(5, 1) * 6, [TOKENIZER_SIZE + 5, 7, 8] * 7]
    usual = answer_alone(alone, PROMPT, max_tokens=60, temperature=0)
    with LLM(tiny_model, speculative_config=speculation[method], **SMALL) as llm:
        counts = llm._engine.draft_counts
        for settings in (
            GUIDED,
            GUIDED | {"n": 3, "temperature": 0.3},
            {"temperature": 0, "frequency_penalty": 0.3, "repetition_penalty": 1.1, "logprobs": 5},
            {"temperature": 0, "stop_token_ids": usual.token_ids[20:24], "min_tokens": 22},
            {"temperature": 0, "stop": [c for c in usual.text[30:] if c.isalnum()][:1]},
            {"n": 4, "prompt_logprobs": 2, "logit_bias": {9: 4, 10: 4}},
        ):
            before = counts.accepted_tokens
            assert outputs(llm, prompts, **settings) == outputs(alone, prompts, **settings)
            assert counts.accepted_tokens > before, settings
        assert llm._engine.scheduler.pool.available == 24


def test_a_sequence_runs_to_the_last_position_of_its_pool_and_past_the_drafts(tiny_model, speculation, alone):
    config = speculation["draft"] | {"max_model_len": 50}
    options = SMALL | {"num_gpu_blocks_override": 5, "max_num_seqs": 1}
    with LLM(tiny_model, speculative_config=config, **options) as llm:
        assert answer_alone(llm, PROMPT, max_tokens=43) == answer_alone(alone, PROMPT, max_tokens=43)
        assert llm._engine.draft_counts.accepted_tokens > 0


@pytest.mark.parametrize("blocks", [12, 64])
def test_a_model_that_drafts_for_itself_is_never_wrong(tiny_model, alone, blocks):
    """So its noise is the target's, and its KV is whole after handoffs, cache hits, forks and preemption."""
    config = {"model": tiny_model, "adaptive": False, "num_speculative_tokens": 5}
    options = {"speculative_config": config, "num_gpu_blocks_override": blocks, "max_num_batched_tokens": 24}
    with threaded_cluster(tiny_model, [("prefill", options), ("decode", options)]) as (client, _):
        first = client.answer(random_prompt(70, 0), max_tokens=30, presence_penalty=1)
        assert client.node("decode")["prompt_tokens_computed"] == 0
        prompts = [random_prompt(70, 0) + first.token_ids + [tail] for tail in range(3, 6)]
        streams = [client.create(prompt, stream=True, max_tokens=80) for prompt in prompts]
        for prompt, stream in zip(prompts, streams, strict=True):
            assert join_chunks(stream) == answer_alone(alone, prompt, max_tokens=80)
        client.create(PROMPT, n=3, max_tokens=40)
        client.wait_until_clean()
        decode = client.node("decode")
    assert decode["accepted_tokens"] == decode["draft_tokens"] > 200


def test_triton_gives_the_tokens_of_the_reference(tiny_model, speculation, device):
    options = {"dtype": "float32", "kv_cache_dtype": "float32", "num_gpu_blocks_override": 4}
    options |= {"max_num_seqs": 1, "max_num_batched_tokens": 32}
    prompt, settings = [9, 9, 10] * 4, {"max_tokens": 4, "logit_bias": {9: 7, 10: 7}}
    with LLM(tiny_model, kernels="reference", device="cpu", **options) as reference:
        expected = answer_alone(reference, prompt, **settings)
    options |= {"kernels": "triton", "device": device.type, "speculative_config": speculation["draft"]}
    with LLM(tiny_model, **options) as llm:
        answer = answer_alone(llm, prompt, **settings)
        assert llm._engine.draft_counts.accepted_tokens > 0
    assert answer.token_ids == expected.token_ids
    assert answer.logprobs == pytest.approx(expected.logprobs, abs=1e-3)


def test_serve_takes_the_flag_and_counts_acceptance(tiny_model, speculation, alone):
    flags = ["--prefill-nodes=1", "--decode-nodes=1", "--device=cpu", "--num-gpu-blocks-override=64"]
    with serve(tiny_model, *flags, flag_for(speculation["draft"])) as server:
        client = server.wait_until_ready()
        assert client.answer(PROMPT, max_tokens=50) == answer_alone(alone, PROMPT, max_tokens=50)
        decode = client.node("decode")
        with urllib.request.urlopen(f"{client.url}/metrics") as response:
            lines = response.read().decode().splitlines()
        for name in ("drafts", "draft_tokens", "accepted_tokens"):
            (line,) = (line for line in lines if line.startswith(f"vllm:spec_decode_num_{name}_total"))
            assert float(line.split()[-1]) == decode[name] > 0


@each_method
def test_a_stream_survives_sigkill(tiny_model, speculation, alone, method):
    settings, flag = {"max_tokens": 60, "logit_bias": {9: 6}}, flag_for(speculation[method])
    freeze = (NodeMachine, "plan", after_ten_tokens)
    with (
        ThreadedCoordinator(tiny_model) as coordinator,
        forked_node(coordinator.address, tiny_model, "prefill", flag),
        forked_node(coordinator.address, tiny_model, "decode", flag, freeze_at=freeze) as decode,
    ):
        client = coordinator.client
        client.wait_for_nodes(2, links=1)
        stream = client.create(PROMPT, stream=True, **settings)
        decode.wait_until_frozen()
        decode.kill()
        assert join_chunks(stream) == answer_alone(alone, PROMPT, **settings)
        client.wait_until_clean()
        assert client.cluster()["failovers"] == 1
        assert client.node("prefill")["accepted_tokens"] > 0


def test_a_draft_model_with_another_vocabulary_is_refused(tiny_model, tmp_path):
    file = write_tiny_llama(tmp_path) / "tokenizer.json"
    file.write_text(file.read_text().replace("<|im_end|>", "<|end|>"))
    with pytest.raises(SetupError, match=r"draft model .* vocabulary is not the target's.* at id 2\."):
        LLM(tiny_model, speculative_config={"model": tmp_path})


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("ngram", "JSON object"),
        ({}, "method: Field required"),
        ({"method": "eagle"}, "'ngram' or 'draft_model'"),
        ({"method": "draft_model", "draft_tensor_parallel_size": 1}, "needs a model"),
        ({"model": "m", "draft_tensor_parallel_size": 2}, "can only be 1"),
        ({"method": "ngram", "model": "m"}, "model belongs to the method draft_model"),
        ({"method": "ngram", "num_speculative_token": 3}, "did you mean 'num_speculative_tokens'"),
        ({"method": "ngram", "num_speculative_tokens": 0}, "num_speculative_tokens: .* 1"),
        ({"method": "ngram", "prompt_lookup_min": 5, "prompt_lookup_max": 4}, "more than prompt_lookup_max"),
    ],
)
def test_a_bad_config_names_its_fault(tiny_model, config, message):
    with pytest.raises(SetupError, match=message):
        LLM(tiny_model, speculative_config=config)


def test_a_simulation_speeds_up_with_acceptance_and_loses_nothing_without(tiny_model):
    load = {"workload": "code-qa", "input_scale": 0.1, "num_prompts": 30, "hardware": "a100"}
    plain = splitserve.simulate(tiny_model, **load)
    never, often = (
        splitserve.simulate(tiny_model, **load, speculative_config={"method": "ngram"}, acceptance_rate=rate)
        for rate in (0, 0.8)
    )
    assert never["accepted_tokens"] == plain["draft_tokens"] == 0 < often["accepted_tokens"]
    assert never["mean_tpot_ms"] == pytest.approx(plain["mean_tpot_ms"], rel=0.03)
    assert often["mean_tpot_ms"] < plain["mean_tpot_ms"] / 2.5
    short = {"model": tiny_model, "adaptive": False, "max_model_len": 2}
    assert not splitserve.simulate(tiny_model, **load, speculative_config=short, acceptance_rate=1)[
        "draft_tokens"
    ]
    with pytest.raises(SetupError, match="--acceptance-rate together"):
        splitserve.simulate(tiny_model, **load, speculative_config={"method": "ngram"})


def test_a_stop_string_among_the_guesses_of_one_step_drops_the_rest(tiny_model, alone):
    usual = answer_alone(alone, PROMPT, max_tokens=60, temperature=0)
    with LLM(tiny_model, speculative_config={"model": tiny_model, "adaptive": False}, **SMALL) as llm:
        for stop in [c for c in usual.text if c.isalnum()][:4]:
            settings = {"temperature": 0, "stop": stop}
            assert outputs(llm, [PROMPT], **settings) == outputs(alone, [PROMPT], **settings)
        assert llm._engine.scheduler.pool.available == 24


def test_a_draft_model_stays_within_its_own_positions_and_follows_dtype(tiny_model, tmp_path):
    config = {"model": write_tiny_llama(tmp_path, max_position_embeddings=64, dtype="float32")}
    with LLM(tiny_model, speculative_config=config, max_model_len=200, dtype="bfloat16", **SMALL) as llm:
        runner = llm._engine.runner
        assert (runner.draft.limits.longest_context, runner.draft.revision["dtype"]) == (64, "bfloat16")
        assert "max_model_len 64" in runner.revision["draft_model"]
    with pytest.raises(SetupError, match="64 positions, fewer than the max_model_len"):
        LLM(tiny_model, speculative_config=config | {"max_model_len": 10**10})


def test_a_draft_model_without_a_tokenizer_takes_the_one_given(tiny_model, tmp_path):
    (write_tiny_llama(tmp_path) / "tokenizer.json").unlink()
    options = {"model": tiny_model, "speculative_config": {"model": tmp_path}}
    with pytest.raises(SetupError, match="--tokenizer"):
        Checkpoint.open(EngineOptions(**options))
    assert Checkpoint.open(EngineOptions(**options, tokenizer=tiny_model)).draft


def test_the_weights_of_both_models_must_fit_together(tiny_model, monkeypatch):
    options = EngineOptions(model=tiny_model, device="cpu", speculative_config={"model": tiny_model})
    each = Checkpoint.open(options).draft_bytes(options)
    monkeypatch.setattr("splitserve.models.checkpoint.checkpoint.available_bytes", lambda: 1.5 * each)
    with pytest.raises(SetupError, match="and its draft model need"):
        Checkpoint.open(options)


def test_a_node_that_overlaps_steps_is_told_that_its_coordinator_speculates():
    offer = Offer(offered_options(EngineOptions(speculative_config={"method": "ngram"})))
    with pytest.raises(SetupError, match=r"coordinator's\. --speculative-config: .* --async-scheduling"):
        merge_offer(offer, EngineOptions(async_scheduling=True))
