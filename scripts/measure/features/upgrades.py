"""Replacing the coordinator and the nodes under live streams, and what API processes cost.

The new revision is the same model with int8 weights, whose log-probabilities tell its answers apart.
"""

import contextlib
import itertools
import os
import signal
import statistics
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import psutil

from scripts.measure.running import Server, cpu_seconds, medians, pss_mib, running
from splitserve import SetupError
from splitserve.launch.local_server import LocalServer
from tests.support.waiting import eventually

SPLIT = ("--prefill-nodes=1", "--decode-nodes=1", "--num-gpu-blocks-override=256")
STREAMS = 4
REVISIONS = ("default", "v2")
_PROMPT_TOKENS = 50
_wait = partial(eventually, seconds=300, every=0.1)

Content = tuple[tuple[str, float], ...]


class Answer(NamedTuple):
    content: Content | None
    """Each token's text and log-probability. None if the request failed."""
    longest_gap_s: float


def coordinator_restart(model: str) -> dict[str, Any]:
    """The longest pause of four sampled streams when the coordinator gets SIGKILL, five times."""
    with running("serve", model, *SPLIT) as server, ThreadPoolExecutor(STREAMS) as pool:
        calm = list(pool.map(lambda seed: _ask(server, seed, 100), range(STREAMS)))
        pauses_s, unchanged, resumed = [], 0, 0
        for _ in range(5):
            halfway = threading.Event()
            answers = pool.map(partial(_ask, server, tokens=100, halfway=halfway), range(STREAMS))
            _wait(halfway.is_set)
            resumed += _kill_coordinator(server)
            pairs = list(zip(answers, calm, strict=True))
            pauses_s.append(max(answer.longest_gap_s for answer, _ in pairs))
            unchanged += sum(answer.content == usual.content for answer, usual in pairs if answer.content)
    figures = {"streams": 5 * STREAMS, "resumed": resumed, "unchanged": unchanged, "pauses_s": pauses_s}
    return figures | {"undisturbed_longest_gap_s": max(answer.longest_gap_s for answer in calm)}


def upgrade(model: str) -> dict[str, Any]:
    """A 5% canary; then the coordinator is killed and every node replaced, under four busy clients."""
    with running("serve", model, *SPLIT) as server, contextlib.ExitStack() as nodes:
        old = {node["role"]: node["id"] for node in server.cluster()["nodes"]}
        server.connection.post("/cluster/traffic?weights=default:95,v2:5")
        _add_node(server, "decode", nodes)
        first = _revisions_by_answer(server, 1, 1)
        with ThreadPoolExecutor(STREAMS) as pool:
            canary = _tally(pool.map(lambda _: _ask(server, 0, 1), range(1000)), first)

        whole = _revisions_by_answer(server, STREAMS, 60)
        with _clients(server, 60) as answers:
            resumed = [_kill_coordinator(server)]
            weights = {each["name"]: each["weight"] for each in server.cluster()["revisions"]}
            server.connection.post("/cluster/traffic?weights=auto")
            _drain(server, old["decode"])
            _add_node(server, "prefill", nodes)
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
            start_s, cluster = time.perf_counter() - began, server.cluster()
            pids = {cluster["coordinator_pid"], *(api["pid"] for api in cluster["api_servers"])}
            head = list(map(psutil.Process, pids))
            start_cpu_s, replies = cpu_seconds(head), server.stream(8, 20, count=20)
            figures = {
                "start_s": start_s,
                "start_cpu_s": start_cpu_s,
                "first_token_ms": statistics.median(reply.ttft for reply in replies) * 1000,
                "gap_ms": statistics.median(gap for reply in replies for gap in reply.gaps) * 1000,
                "cpu_ms_a_token": (cpu_seconds(head) - start_cpu_s) / 400 * 1000,
                "pss_mib": pss_mib(head),
            }
            runs[count].append(figures)
    return {count: medians(each) for count, each in runs.items()}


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
    with contextlib.suppress(SetupError):
        for event in server.connection.events("/v1/completions", body, {"x-splitserve-revision": revision}):
            for choice in event.get("choices", ()):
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


def _add_node(server: Server, role: str, stack: contextlib.ExitStack) -> None:
    flags = [f"--role={role}", f"--coordinator={server.cluster()['control_address']}", "--threads=1"]
    node = stack.enter_context(LocalServer("node", *flags, "--quantization=int8", "--revision-name=v2"))
    _wait(lambda: node.process.pid in [n["pid"] for n in server.cluster()["nodes"] if n["state"] == "ready"])


def _drain(server: Server, node_id: str) -> None:
    pid = server.connection.post(f"/cluster/nodes/{node_id}/drain")["pid"]
    _wait(lambda: all(node["pid"] != pid for node in server.cluster()["nodes"]))
