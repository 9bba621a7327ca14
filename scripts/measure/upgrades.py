"""Replacing the coordinator and the nodes under live streams, and what API processes cost.

The new revision is the same model with int8 weights, whose log-probabilities tell its answers apart.
"""

import contextlib
import http.client
import itertools
import json
import os
import signal
import statistics
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from paged_engine.options import DEFAULT_MODEL
from scripts.measure.running import Server, fresh_prompt, running

POOL = "--num-gpu-blocks-override=256"
SPLIT = ("--prefill-nodes=1", "--decode-nodes=1", POOL)
STREAMS = 4
_PROMPT_TOKENS = 50


class Answer(NamedTuple):
    content: tuple[tuple[str, float], ...] | None
    """Each token's text and log-probability. None if the request failed."""
    longest_gap_s: float


def coordinator_restart(model: str) -> dict[str, Any]:
    """The longest pause of four sampled streams when the coordinator gets SIGKILL, five times."""
    with running("serve", model, *SPLIT) as server, ThreadPoolExecutor(STREAMS) as pool:
        calm = list(pool.map(lambda seed: _ask(server, seed, 100), range(STREAMS)))
        pauses_s, unchanged, resumed = [], 0, 0
        for _ in range(5):
            halfway = threading.Event()
            answers = [pool.submit(_ask, server, seed, 100, halfway=halfway) for seed in range(STREAMS)]
            halfway.wait()
            os.kill(server.cluster()["coordinator_pid"], signal.SIGKILL)
            pauses_s.append(max(answer.result().longest_gap_s for answer in answers))
            unchanged += sum(a.result().content == b.content for a, b in zip(answers, calm, strict=True))
            resumed += server.cluster()["resumed"]
    figures = {"streams": 5 * STREAMS, "resumed": resumed, "unchanged": unchanged, "pauses_s": pauses_s}
    return figures | {"undisturbed_longest_gap_s": max(answer.longest_gap_s for answer in calm)}


def upgrade(model: str) -> dict[str, Any]:
    """A 5% canary over 1,000 requests; then every node is replaced under four clients that never pause."""
    with running("serve", model, *SPLIT) as server, contextlib.ExitStack() as nodes:
        old = [node["id"] for node in server.cluster()["nodes"]]
        _post(server, "/cluster/traffic?weights=default:95,v2:5")
        nodes.enter_context(_new_node(server, "decode"))
        first = {_ask(server, 0, 1, name).content: name for name in ("default", "v2")}
        with ThreadPoolExecutor(STREAMS) as pool:
            canary = Counter(pool.map(lambda _: first.get(_ask(server, 0, 1).content, "other"), range(1000)))

        whole = {
            _ask(server, seed, 60, name).content: name
            for seed in range(STREAMS)
            for name in ("default", "v2")
        }
        with _clients(server, 60) as answers:
            _post(server, "/cluster/traffic?weights=auto")
            _drain(server, old[1])
            nodes.enter_context(_new_node(server, "prefill"))
            _drain(server, old[0])
            so_far = len(answers)
            _wait(lambda: len(answers) > so_far + STREAMS)
        left = [revision["name"] for revision in server.cluster()["revisions"]]
    kinds = Counter(whole.get(a.content, "mixed") if a.content else "failed" for a in answers)
    rolling = dict.fromkeys(("failed", "mixed"), 0) | kinds
    gap_s = max(answer.longest_gap_s for answer in answers)
    return {"canary": canary, "rolling": rolling, "longest_gap_s": gap_s, "revisions_left": left}


def api_processes(model: str) -> dict[str, Any]:
    """Start-up, memory and a lone request's latency, with the API in the coordinator's process or apart."""
    runs: dict[str, list[dict[str, float]]] = {"0": [], "1": []}
    for count in ("0", "1") * 3:
        began = time.perf_counter()
        with running("serve", model, *SPLIT, f"--api-server-count={count}") as server:
            start_s, firsts_s, gaps_s = time.perf_counter() - began, [], []
            pids = [server.cluster()["coordinator_pid"], *(a["pid"] for a in server.cluster()["api_servers"])]
            head = [process for process in server.process.children() if process.pid in pids]
            start_cpu_s = sum(sum(process.cpu_times()[:2]) for process in head)
            for _ in range(20):
                sent = time.perf_counter()
                times = server.token_times(fresh_prompt(8), 20)
                firsts_s.append(times[0] - sent)
                gaps_s += [later - earlier for earlier, later in itertools.pairwise(times)]
            cpu_s = sum(sum(process.cpu_times()[:2]) for process in head) - start_cpu_s
            runs[count].append(
                {
                    "start_s": start_s,
                    "start_cpu_s": start_cpu_s,
                    "first_token_ms": statistics.median(firsts_s) * 1000,
                    "gap_ms": statistics.median(gaps_s) * 1000,
                    "cpu_ms_a_token": cpu_s / 400 * 1000,
                    "pss_mib": sum(process.memory_full_info().pss for process in head) / 2**20,
                }
            )
    return {
        count: {name: statistics.median(run[name] for run in each) for name in each[0]}
        for count, each in runs.items()
    }


def _ask(
    server: Server, seed: int, tokens: int, revision: str = "", halfway: threading.Event | None = None
) -> Answer:
    body = {"prompt": list(range(100 + seed, 100 + seed + _PROMPT_TOKENS)), "max_tokens": tokens}
    body |= {"seed": seed, "temperature": 0.8, "ignore_eos": True, "logprobs": 0, "stream": True}
    content, times = [], []
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port)) as link:
        link.request("POST", "/v1/completions", json.dumps(body), {"x-splitserve-revision": revision})
        for line in link.getresponse():
            for choice in json.loads(line[6:]).get("choices", ()) if line.startswith(b"data: {") else ():
                content.append((choice["text"], *choice["logprobs"]["token_logprobs"]))
                times.append(time.perf_counter())
            if halfway and len(content) >= tokens // 2:
                halfway.set()
    gap_s = max((later - earlier for earlier, later in itertools.pairwise(times)), default=0.0)
    return Answer(tuple(content) if len(content) == tokens else None, gap_s)


@contextlib.contextmanager
def _clients(server: Server, tokens: int) -> Iterator[list[Answer]]:
    """Enters once each has had an answer, on average."""
    answers: list[Answer] = []
    done = threading.Event()

    def keep_asking(seed: int) -> None:
        while not done.is_set():
            answers.append(_ask(server, seed, tokens))

    with ThreadPoolExecutor(STREAMS) as pool:
        clients = [pool.submit(keep_asking, seed) for seed in range(STREAMS)]
        try:
            _wait(lambda: len(answers) >= STREAMS)
            yield answers
        finally:
            done.set()
        for client in clients:
            client.result()


@contextlib.contextmanager
def _new_node(server: Server, role: str) -> Iterator[None]:
    flags = [f"--role={role}", f"--coordinator={server.cluster()['control_address']}", "--threads=1"]
    command = [
        sys.executable,
        "-m",
        "splitserve",
        "node",
        *flags,
        "--quantization=int8",
        "--revision-name=v2",
    ]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as node:
        try:
            _wait(lambda: (node.pid, "ready") in [(n["pid"], n["state"]) for n in server.cluster()["nodes"]])
            yield
        finally:
            node.kill()


def _drain(server: Server, node_id: str) -> None:
    pid = _post(server, f"/cluster/nodes/{node_id}/drain")["pid"]
    _wait(lambda: all(node["pid"] != pid for node in server.cluster()["nodes"]))


def _post(server: Server, path: str) -> Any:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port)) as link:
        link.request("POST", path)
        response = link.getresponse()
        if response.status >= 300:
            raise RuntimeError(f"{path} answered {response.status}: {response.read()!r}")
        return json.load(response)


def _wait(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + 300
    while not condition():
        if time.monotonic() > deadline:
            raise RuntimeError("the cluster did not get there in 300 s")
        time.sleep(0.1)


def main() -> None:
    known = {"restart": coordinator_restart, "upgrade": upgrade, "api-processes": api_processes}
    if unknown := set(sys.argv[1:]) - set(known):
        sys.exit(f"No such measurement: {', '.join(sorted(unknown))}. There are: {', '.join(known)}.")
    for name in sys.argv[1:] or known:
        figures = json.dumps({"measurement": name} | known[name](DEFAULT_MODEL))
        print(json.dumps(json.loads(figures, parse_float=lambda text: round(float(text), 3))), flush=True)


if __name__ == "__main__":
    main()
