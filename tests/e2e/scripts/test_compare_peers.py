import asyncio
import importlib
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from splitserve.options import DEFAULT_MODEL

SCRIPTS = Path(__file__).parents[3] / "scripts"

# Stands in for llama-server. It notes its process, flags and requests in the file given as its model.
PEER = """
import json, os, sys, time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

log = open(sys.argv[2], "a", buffering=1)
log.write(json.dumps([os.getpid(), sys.argv[3:]]) + "\\n")

class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        os.write(log.fileno(), b"[%d, %d]\\n" % (len(body["prompt"]), body["max_tokens"]))
        self.do_GET()
        for _ in range(body["max_tokens"] - ("short" in sys.argv[2])):
            self.wfile.write(b'data: {"choices": [{"text": "a"}]}\\n\\n')
            time.sleep(0.0005)
        self.wfile.write(b"data: [DONE]\\n\\n")

ThreadingHTTPServer.request_queue_size = 64
ThreadingHTTPServer(("127.0.0.1", int(sys.argv[-1])), Handler).serve_forever()
"""


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    module = importlib.import_module("compare_peers")
    probe = module.CeilingProbe
    monkeypatch.setattr(module, "CeilingProbe", lambda threads: probe(threads, buffer_bytes=1 << 20))
    return module


@pytest.fixture
def peer(tmp_path):
    path = tmp_path / "llama-server"
    path.write_text(f"#!{sys.executable}\n{PEER}")
    path.chmod(0o755)
    return str(path)


def test_time_that_the_host_steals_disturbs_a_turn(script, monkeypatch):
    stolen_s = iter([0, 1000])
    monkeypatch.setattr(
        psutil, "cpu_times", lambda: SimpleNamespace(user=0, nice=0, system=0, steal=next(stolen_s))
    )
    monkeypatch.setattr(script.Arena, "_run", lambda *_: asyncio.sleep(0, {}))
    _, bystanders = script.Arena(None, []).turn((), None, "")
    assert bystanders["outside_cores"] > script.results.OUTSIDE_CORES


@pytest.mark.slow
def test_a_run_sends_the_workloads_keeps_going_past_a_failure_and_leaves_no_process(script, peer, tmp_path):
    good, short, output = tmp_path / "f16", tmp_path / "short", tmp_path / "out.json"
    good.touch()
    short.touch()
    flags = f"--rounds 1 --contestants llama-q8 llama-f16 --output {output}".split()
    assert script.main([peer, str(good), str(short), *flags]) == 3
    (pid, arguments), *requests = map(json.loads, good.read_text().splitlines())
    assert arguments[2:6] == ["-np", "16", "-c", "40960"]
    assert [requests.count(shape) for shape in ([128, 64], [2048, 1], [16, 128])] == [35, 2, 8]
    assert [1024, 2] in requests
    assert not psutil.pid_exists(pid)
    record = json.loads(output.read_text())
    assert {workload: list(rows) for workload, rows in record["summary"].items()} == {
        workload: ["llama-f16"] for workload in ("single", "prefill", "batch", "interference")
    }
    assert [failure["contestant"] for failure in record["failures"]] == ["llama-q8"] * 4


def test_rounds_alternate_and_only_some_enter_interference(script):
    turns = script.schedule(2, ["single", "interference"], ["splitserve", "llama-f16-b64", "transformers"])
    assert [name for _, _, name in turns] == [
        *("splitserve", "transformers", "splitserve", "llama-f16-b64"),
        *("transformers", "splitserve", "llama-f16-b64", "splitserve"),
    ]


def test_saved_figures_give_medians_ratios_shares_and_a_plot(script, tmp_path, capsys):
    speeds = {
        "splitserve": [30, 90, 40],
        "llama-f16": [20, 10, 25],
        "splitserve-int8": [75],
        "llama-q8": [50],
    }
    record = {
        "version": 1,
        "model": "m",
        "cpu": "c",
        "threads": 2,
        "shape": {"layer_weights": 400, "head_weights": 100, "query_width": 0, "kv_width": 0},
        "ceilings": {"read_bytes_per_s": 1e5, "flop_per_s": 1e9},
        "failures": [],
        "turns": [
            {"workload": "single", "contestant": name, "figures": {"tokens_per_s": speed}, "idle_cores": 0.5}
            | {"outside_cores": float(name == "llama-q8")}
            for name, values in speeds.items()
            for speed in values
        ],
    }
    (tmp_path / "r.json").write_text(json.dumps(record))
    assert script.main(["--from", str(tmp_path / "r.json"), "--plot", str(tmp_path / "r.svg")]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert "splitserve 40.0 (30.0 to 90.0, 3) 2.00x llama-f16, 40% of the limit of 100" in printed
    assert "1.50x llama-q8, 38% of the limit of 200" in printed
    assert printed.endswith("being timed. DISTURBED: llama-q8 on single: other programs used 1.0 cores")
    assert "40% of the limit" in (tmp_path / "r.svg").read_text()


def test_the_model_shape_counts_every_matrix(script):
    shape = script.ModelShape.load(DEFAULT_MODEL)
    norms = (2 * 30 + 1) * 576
    assert shape.layer_weights + shape.head_weights + norms == 134_515_008


def test_the_ceiling_loops_do_all_the_work_that_they_are_credited_with(script):
    probe = script.CeilingProbe(1)
    assert probe.multiply(1000) == 1000 * probe.lanes * probe.chains
    words = np.arange(5000, dtype=np.int64)
    aligned = words[-words.ctypes.data % 64 // 8 :][:4096]
    for streams in (1, 2, 4, 8):
        assert probe.read(aligned.ctypes.data, aligned.nbytes, streams) == aligned.sum()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["no-such-server", "no-such.gguf"], "is not a file"),
        (["--contestants", "llama-q8"], "needs the paths"),
        (["--contestants", "transformers", "--workloads", "interference"], "None of these"),
        (["--from", __file__], "was not written by"),
    ],
)
def test_a_mistake_gets_one_message(script, capsys, words, message):
    assert script.main(words) == 1
    assert message in capsys.readouterr().err
