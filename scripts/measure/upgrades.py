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
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from scripts.measure.running import Server, fresh_prompt, running

POOL = "--num-gpu-blocks-override=256"
SPLIT = ("--prefill-nodes=1", "--decode-nodes=1", POOL)
STREAMS = 4
REVISIONS = ("default", "v2")
_PROMPT_TOKENS = 50

Content = tuple[tuple[str, float], ...]


class Answer(NamedTuple):
    content: Content | None
    """Each token's text and log-probability. None if the request failed."""
    longest_gap_s: float


def coordinator_restart(model: str) -> dict[str, Any]:
    """The longest pause of four sampled streams when the coordinator gets SIGKILL, five times."""
    with running("serve", model, *SPLIT) as server, ThreadPoolExecutor(STREAMS) as pool:
        calm = list(pool.map(lambda seed: _ask(server, seed, 100), range(STREAMS)))
        known: dict[Content | None, int] = {
            each.content: seed for seed, each in enumerate(calm) if each.content
        }
        pauses_s, unchanged, resumed = [], 0, 0
        for _ in range(5):
            halfway = threading.Event()
            answers = [pool.submit(_ask, server, seed, 100, halfway=halfway) for seed in range(STREAMS)]
            _wait(halfway.is_set)
            resumed += _kill_coordinator(server)
            pauses_s.append(max(answer.result().longest_gap_s for answer in answers))
            unchanged += sum(
                known.get(answer.result().content) == seed for seed, answer in enumerate(answers)
            )
    figures = {"streams": 5 * STREAMS, "resumed": resumed, "unchanged": unchanged, "pauses_s": pauses_s}
    return figures | {"undisturbed_longest_gap_s": max(answer.longest_gap_s for answer in calm)}


def upgrade(model: str) -> dict[str, Any]:
    """A 5% canary; then the coordinator is killed and every node replaced, under four busy clients."""
    with running("serve", model, *SPLIT) as server, contextlib.ExitStack() as nodes:
        old = {node["role"]: node["id"] for node in server.cluster()["nodes"]}
        _post(server, "/cluster/traffic?weights=default:95,v2:5")
        nodes.enter_context(_new_node(server, "decode"))
        first = _revisions_by_answer(server, 1, 1)
        with ThreadPoolExecutor(STREAMS) as pool:
            canary = _tally(pool.map(lambda _: _ask(server, 0, 1), range(1000)), first)

        whole = _revisions_by_answer(server, STREAMS, 60)
        with _clients(server, 60) as answers:
            resumed = [_kill_coordinator(server)]
            weights = {each["name"]: each["weight"] for each in server.cluster()["revisions"]}
            _post(server, "/cluster/traffic?weights=auto")
            _drain(server, old["decode"])
            nodes.enter_context(_new_node(server, "prefill"))
            _drain(server, old["prefill"])
            moved = server.cluster()["moved"]
            resumed.append(_kill_coordinator(server))
            so_far = len(answers)
            _wait(lambda: len(answers) > so_far + STREAMS)
        left = [node["revision"] for node in server.cluster()["nodes"]]
    return {
        "canary": canary,
        "rolling": _tally(answers, whole),
        "resumed": resumed,
        "moved": moved,
        "weights_after_restart": weights,
        "nodes_left": left,
        "longest_gap_s": max(answer.longest_gap_s for answer in answers),
    }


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


def _revisions_by_answer(server: Server, seeds: int, tokens: int) -> dict[Content | None, str]:
    known = {_ask(server, seed, tokens, name).content: name for seed in range(seeds) for name in REVISIONS}
    if None in known or len(known) != seeds * len(REVISIONS):
        raise RuntimeError("each revision must give an answer of its own")
    return known


def _tally(answers: Iterable[Answer], known: dict[Content | None, str]) -> dict[str, int]:
    """An answer is "neither" unless all of it is one revision's, bit for bit."""
    kinds = Counter(known.get(each.content, "neither") if each.content else "failed" for each in answers)
    return {kind: kinds[kind] for kind in (*REVISIONS, "neither", "failed")}


def _kill_coordinator(server: Server) -> int:
    """Returns how many sequences the next one took over."""
    pid = server.cluster()["coordinator_pid"]
    os.kill(pid, signal.SIGKILL)
    _wait(lambda: server.cluster()["coordinator_pid"] != pid)
    return int(server.cluster()["resumed"])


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
    flags += ["--quantization=int8", "--revision-name=v2"]
    command = [sys.executable, "-m", "splitserve", "node", *flags]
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
