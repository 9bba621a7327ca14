"""`run-batch` with a cluster of its own."""

import json
import re
import shutil
import signal

import pytest

from support.answers import USUAL, answer_alone, random_prompt
from support.cluster.processes import START_S, Command, is_running
from support.engine.tiny_models import TOKENIZER_SIZE, write_tiny_llama
from support.waiting import eventually

PROMPTS = [random_prompt(20, seed) for seed in range(40)]
SETTINGS = {"max_tokens": 60}


def write_input(path):
    with path.open("w") as file:
        for index, prompt in enumerate(PROMPTS):
            body = USUAL | SETTINGS | {"prompt": prompt, "return_token_ids": True}
            print(json.dumps({"custom_id": str(index), "url": "/v1/completions", "body": body}), file=file)


@pytest.mark.slow
def test_an_interrupted_batch_resumes_to_the_same_answers_and_leaves_no_process(tiny_model, alone, tmp_path):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    write_input(source)
    output.touch()
    command = ("run-batch", "-i", source, "-o", output, "--model", tiny_model, "--device=cpu")
    command += ("--num-gpu-blocks-override=256",)
    kept = []
    for number, code in ((signal.SIGKILL, -signal.SIGKILL), (signal.SIGINT, 130)):
        with Command(*command, "--mixed-nodes=1", "--max-concurrency=1") as run:
            eventually(lambda had=kept: output.read_bytes().count(b"\n") > len(had), START_S)
            children = run.process.children(recursive=True)
            assert len(children) == 5  # serve, the API, the coordinator, the node and its fork server
            run.process.send_signal(number)
            assert run.process.wait(30) == code
            eventually(lambda children=children: not any(map(is_running, children)), seconds=5)
            assert "Traceback" not in run.output
        kept = output.read_bytes().split(b"\n")[:-1]
        assert len(kept) < len(PROMPTS)
    with Command(*command, "--prefill-nodes=1", "--decode-nodes=1") as run:
        run.wait_for("is ready")
        children = run.process.children(recursive=True)
        assert run.process.wait(START_S) == 0
        assert not any(map(is_running, children))

    lines = output.read_bytes().splitlines()
    assert lines[: len(kept)] == kept  # an answer that was made again would have new ids
    results = [json.loads(line) for line in lines]
    assert [result["custom_id"] for result in results] == [str(index) for index in range(len(PROMPTS))]
    for prompt, result in zip(PROMPTS, results, strict=True):
        (choice,) = result["response"]["body"]["choices"]
        assert choice["token_ids"] == answer_alone(alone, prompt, **SETTINGS).token_ids


@pytest.mark.slow
def test_a_batch_is_not_resumed_with_other_weights_or_flags(tiny_model, tmp_path):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    write_input(source)
    model = shutil.copytree(tiny_model, tmp_path / "model")
    command = ("run-batch", "-i", source, "-o", output, "--model", model, "--device=cpu", "--mixed-nodes=1")
    with Command(*command) as run:
        assert run.process.wait(START_S) == 0
    output.write_bytes(begun := output.read_bytes()[:-10])
    write_tiny_llama(model, seed=1, vocab_size=TOKENIZER_SIZE + 13)
    with Command(*command, "--quantization=int8", "--generation-config=vllm") as run:
        assert run.process.wait(START_S) == 1
        assert re.search("Error: .*the weights.*; --quantization, .*--generation-config", run.output)
    assert output.read_bytes() == begun


def test_a_server_that_cannot_start_says_why_and_writes_nothing(tmp_path):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    write_input(source)
    source.write_text("{oops\n" + source.read_text())
    with Command("run-batch", "-i", source, "-o", output, "--prefill-nodes=2") as run:
        assert run.process.wait(60) == 1
        assert run.output.startswith("Error: No node would do decode")
    assert output.read_bytes() == b""
