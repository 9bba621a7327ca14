"""`splitserve bench` against the real API."""

import asyncio
import json
import shlex
import socket
import subprocess
import sys

import pytest
from typer.testing import CliRunner

import splitserve
from splitserve import SetupError
from splitserve.cli.app import app
from splitserve.options import DEFAULT_MODEL

SMALL = "--input-len 20 --output-len 5 --num-prompts 4"


def bench(url, flags=""):
    return CliRunner().invoke(app, ["bench", "--base-url", url, *shlex.split(flags)], catch_exceptions=False)


def test_a_pasted_vllm_command_line_runs_without_torch(server, tmp_path):
    flags = (
        f"bench serve --backend vllm --port {server.port} --model {DEFAULT_MODEL} --served-model-name m "
        "--dataset-name random --random-input-len 20 --random_output_len 5 --num-prompts 4 --ignore-eos "
        "--goodput ttft:60000 tpot:60000 itl:60000 --trust-remote-code --metadata tp=1 version=7 "
        "--percentile-metrics ttft,e2el --percentile-metrics tpot --metric-percentiles 50,95 "
        "--metric-percentiles 99 --api-key sk-made-up --save-result "
        "--header a=hidden-one b=2 --request-rate inf --temperature 0 --extra-body '{\"seed\": 3}'"
    )
    command = [sys.executable, "-X", "importtime", "-m", "splitserve", *shlex.split(flags)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert imported & {"aiohttp", "torch", "transformers"} == {"aiohttp"}
    assert "4/4" in done.stderr
    assert all(word in done.stdout for word in ("p95", "p99", "TTFT", "TPOT"))
    (path,) = tmp_path.glob("vllm-infqps-SmolLM2-135M-Instruct-*.json")
    assert "sk-made-up" not in path.read_text()
    assert "hidden-one" not in path.read_text()
    result = json.loads(path.read_text(), parse_constant=pytest.fail)
    expected = {"version": 1, "completed": 4, "total_input_tokens": 80, "total_output_tokens": 20, "tp": "1"}
    assert {key: result[key] for key in expected} == expected
    assert result["goodput"] == {"ttft": 60000, "tpot": 60000, "itl": 60000}
    assert result["request_goodput"] == result["request_throughput"]
    assert [len(generation.prompt) for generation in server.coordinator.generations] == [20] * 5
    assert (server.coordinator.last.params.seed, server.coordinator.last.params.temperature) == (3, 0)


def test_the_defaults_need_only_an_address(server):
    server.coordinator.max_model_len = 2048
    result = splitserve.bench(base_url=server.url + "/v1")
    assert (result["model_id"], result["tokenizer_id"]) == ("m", DEFAULT_MODEL)
    assert (result["total_input_tokens"], result["total_output_tokens"]) == (16 * 1024, 16 * 128)


def test_chat_from_inside_an_event_loop(server):
    async def cell():
        return splitserve.bench(
            base_url=server.url,
            backend="openai-chat",
            random_input_len=9,
            random_output_len=5,
            save_detailed=True,
        )

    result = asyncio.run(cell())
    assert [len(gaps) for gaps in result["itls"]] == [4] * 16
    assert set(result["input_lens"]) == {len(server.coordinator.last.prompt)}


def test_failed_requests_are_explained_saved_and_change_the_exit_code(server, tmp_path):
    server.coordinator.play(100, 101, RuntimeError("a node died"))
    done = bench(server.url, f"{SMALL} --num-warmups 0 --output {tmp_path}/new/r.json")
    assert done.exit_code == 3
    assert "4 failed with error event" in done.stdout
    assert json.loads((tmp_path / "new/r.json").read_text())["failed"] == 4


def test_results_can_be_appended(server, tmp_path):
    for label in "ab":
        bench(server.url, f"{SMALL} --append-result --result-filename {tmp_path}/r --label {label}")
    assert [json.loads(line)["label"] for line in (tmp_path / "r").read_text().splitlines()] == ["a", "b"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--goodput ttft:1 speed:2", "--goodput speed:2"),
        ("--goodput ttft:nan", "--goodput ttft:nan"),
        ("--request-rate 0", "--request-rate 0"),
        ("--request-rate nan", "--request-rate nan"),
        ("--metric-percentiles 50,101", "--metric-percentiles 101"),
        ("--percentile-metrics ttfb", "--percentile-metrics ttfb"),
        ("--dataset-name sonnet", "--dataset-name sonnet"),
        ("--extra-body [1]", "JSON object"),
        ("--header novalue", "KEY=VALUE"),
        ("--header 'a b=c'", "HTTP does not allow"),
        ("--base-url ftp://127.0.0.1", "server's address"),
        ("--output .", "it is a folder"),
        ("--tokenizer tests", "--tokenizer"),
        ("", "needs 1152 tokens, and the server allows 256"),
        (f"{SMALL} --served-model-name other --tokenizer {DEFAULT_MODEL}", "HTTP 404: The model `other`"),
    ],
)
def test_a_mistake_gets_one_message(server, flags, message):
    with pytest.raises(SetupError, match=message):
        bench(server.url, flags)
    assert not server.coordinator.generations


def test_an_unreachable_server_gets_one_message():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        with pytest.raises(SetupError, match=r"No server is ready at .*connection refused"):
            bench(f"127.0.0.1:{held.getsockname()[1]}")
