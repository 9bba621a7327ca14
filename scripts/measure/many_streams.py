"""Many streams at once through the real API and coordinator, on scripted nodes, and what they cost."""

import asyncio
import itertools
import json
import math
import random
import time
from typing import Any, NamedTuple

import aiohttp
import numpy as np
import psutil
import uvloop

from scripts.measure.running import Server, cpu_seconds, fresh_prompt, running
from scripts.measure.scripted_node import MOST_SEQUENCES, scripted_nodes, scripted_token
from splitserve.benchmark.records import Request
from splitserve.client.session import NETWORK_ERRORS
from splitserve.client.sse import DONE, read_events
from splitserve.process.open_files import allow_connections

_AS_IN_SERVE = "--api-server-count=1"
_STREAM_TIMEOUT_S = 240
_NODES_OF_A_ROLE = 8
_STEP_S = 0.02
_IDLE_S = 10
_WORDS = ("cat", "dog", "house", "river", "green", "under", "walks", "seven")
_CAUSES = ("request", "prompt_token", "output_token", "step", "node_second")


class _Load(NamedTuple):
    clients: int
    requests_each: int
    words: int
    output_tokens: int


_LOADS = (
    _Load(0, 0, 0, 0),
    _Load(_NODES_OF_A_ROLE, 1, 8, 400),
    _Load(32 * _NODES_OF_A_ROLE, 1, 8, 400),
    _Load(16, 60, 8, 2),
    _Load(16, 60, 900, 2),
)
"""One for each cause, so that their costs can be solved for."""


class _Stream(NamedTuple):
    body: bytes
    first_at: float
    last_at: float


def streams(model: str, count: int = 1500, tokens: int = 400, step_s: float = 0.05) -> dict[str, Any]:
    """1,500 streams at once on scripted nodes, with every token of each checked."""
    roles = ["prefill", *["decode"] * math.ceil(count / MOST_SEQUENCES)]
    allow_connections(count)
    with (
        scripted_nodes(model, roles, step_s) as flags,
        running("coordinator", model, *flags, _AS_IN_SERVE) as server,
    ):
        family = server.processes()
        cpu_s, began = -cpu_seconds(family), time.perf_counter()
        ended = uvloop.run(_stream_all(server, count, tokens))
        cpu_s, wall_s = cpu_s + cpu_seconds(family), time.perf_counter() - began
        cluster, resident = server.cluster(), sum(process.memory_info().rss for process in family)
    whole = [_tokens(s.body) == [scripted_token(n, at) for at in range(tokens)] for n, s in enumerate(ended)]
    changes = sorted([(s.first_at, 1) for s in ended] + [(s.last_at, -1) for s in ended])
    return {
        "streams": count,
        "lost": whole.count(False),
        "most_at_once": max(itertools.accumulate(change for _, change in changes)),
        "recomputed": cluster["failovers"] + cluster["failed_transfers"],
        "tokens_per_s": count * tokens / wall_s,
        "server_cpu_us_per_token": 1e6 * cpu_s / (count * tokens),
        "server_megabytes": resident / 1e6,
    }


async def _stream_all(server: Server, count: int, tokens: int) -> list[_Stream]:
    async def stream(seed: int) -> _Stream:
        """It only collects bytes, so that the client is not what is measured."""
        fields = {"prompt": fresh_prompt(32), "max_tokens": tokens, "seed": seed}
        fields |= {"ignore_eos": True, "stream": True, "return_token_ids": True}
        body, first_at = bytearray(), math.inf
        try:
            async with session.post(url, json=fields) as response:
                while data := await response.content.readany():
                    body += data
                    if first_at == math.inf and b"data: {" in body:
                        first_at = time.perf_counter()
        except NETWORK_ERRORS:  # which a timeout is too
            body.clear()  # the stream counts as lost
        now = time.perf_counter()
        return _Stream(bytes(body), min(first_at, now), now)

    url = f"{server.url}/v1/completions"
    async with server.connection.session(aiohttp.ClientTimeout(_STREAM_TIMEOUT_S)) as session:
        return await asyncio.gather(*map(stream, range(count)))


def _tokens(body: bytes) -> list[int] | None:
    """None unless the stream was closed properly."""
    events = list(read_events([body]))
    if events[-1:] != [DONE]:
        return None
    choices = (choice for event in events[:-1] for choice in json.loads(event).get("choices", ()))
    return [token for choice in choices for token in choice["token_ids"] or ()]


def capacity(model: str) -> dict[str, Any]:
    """CPU time of the coordinator and of an API process for a request, a token, a node's step and a node."""
    limits = "--placement=split", "--slo-ttft-ms=60000", "--slo-tpot-ms=1000"  # forecasts, and no refusals
    with (
        scripted_nodes(model, ["prefill", "decode"] * _NODES_OF_A_ROLE, _STEP_S) as flags,
        running("coordinator", model, *flags, *limits, _AS_IN_SERVE) as server,
    ):
        cluster = server.cluster()
        processes = list(map(psutil.Process, (cluster["coordinator_pid"], cluster["api_servers"][0]["pid"])))
        _measure(server, processes, _Load(16, 5, 900, 2))  # the first requests import and compile
        counts, cpu_s = zip(*(_measure(server, processes, load) for load in _LOADS), strict=True)
    each_us = 1e6 * np.linalg.solve(counts, cpu_s).T
    return {
        f"{name}_us": dict(zip(_CAUSES, costs.tolist(), strict=True))
        for name, costs in zip(("coordinator", "api"), each_us, strict=True)
    }


def _measure(server: Server, processes: list[psutil.Process], load: _Load) -> tuple[list[float], list[float]]:
    """How often each cause arose, and each process's CPU seconds."""
    prompts = [
        " ".join(random.choices(_WORDS, k=load.words)) for _ in range(load.clients * load.requests_each)
    ]
    requests = [Request(prompt, load.words, load.output_tokens) for prompt in prompts]
    before, began = [cpu_seconds([process]) for process in processes], time.perf_counter()
    replies = server.bench(requests, load.clients, backend="openai-chat")
    time.sleep(0 if replies else _IDLE_S)
    spent_s = np.subtract([cpu_seconds([process]) for process in processes], before)
    node_seconds = 2 * _NODES_OF_A_ROLE * (time.perf_counter() - began)
    if any(reply.rejected for reply in replies):
        raise RuntimeError("a request was refused")
    read, written = sum(each.prompt_tokens for each in replies), sum(each.output_tokens for each in replies)
    steps = _NODES_OF_A_ROLE * load.output_tokens * (load.requests_each == 1)  # others are the request's
    return [len(replies), read, written, steps, node_seconds], spent_s.tolist()
