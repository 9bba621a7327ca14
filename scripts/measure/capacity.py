"""What traffic costs the coordinator and an API process in CPU time, which is what `plan` counts on."""

import asyncio
import contextlib
import json
import multiprocessing
import random
import time
from typing import Any, NamedTuple

import numpy as np
import psutil

from scripts.measure.running import Server, free_port, running
from scripts.measure.scripted_node import revision_of, run_scripted_node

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


def capacity(model: str) -> dict[str, Any]:
    """CPU time of the coordinator and of an API process for a request, a token, a node's step and a node."""

    revision, port = revision_of(model), free_port()
    roles = ["prefill", "decode"] * _NODES_OF_A_ROLE
    with contextlib.ExitStack() as stack:
        for role in roles:
            arguments = role, f"127.0.0.1:{port}", revision, _STEP_S
            node = multiprocessing.get_context("spawn").Process(target=run_scripted_node, args=arguments)
            node.start()
            stack.callback(node.join)
            stack.callback(node.kill)
        flags = [f"--control-port={port}", f"--min-nodes={len(roles)}", "--api-server-count=1"]
        flags += ["--placement=split", "--slo-ttft-ms=60000", "--slo-tpot-ms=1000"]  # forecasts, no refusals
        server = stack.enter_context(running("coordinator", model, *flags))
        processes = [
            next(child for child in server.process.children() if command in child.cmdline())
            for command in ("coordinator", "api-server")
        ]
        _measure(server, processes, _Load(16, 5, 900, 2))  # the first requests import and compile
        counts, cpu_s = zip(*(_measure(server, processes, load) for load in _LOADS), strict=True)
    each_us = 1e6 * np.linalg.solve(counts, cpu_s).T
    return {
        f"{name}_us": dict(zip(_CAUSES, costs.tolist(), strict=True))
        for name, costs in zip(("coordinator", "api"), each_us, strict=True)
    }


def _measure(server: Server, processes: list[psutil.Process], load: _Load) -> tuple[list[float], list[float]]:
    """How often each cause arose, and each process's CPU seconds."""

    def cpu_s() -> np.ndarray:
        return np.array([sum(process.cpu_times()[:2]) for process in processes])

    async def client() -> int:
        return sum([await _chat(server.port, load) for _ in range(load.requests_each)])

    async def clients() -> int:
        if not load.clients:
            await asyncio.sleep(_IDLE_S)
        return sum(await asyncio.gather(*(client() for _ in range(load.clients))))

    before, began = cpu_s(), time.perf_counter()
    prompt_tokens = asyncio.run(clients())
    spent_s, wall_s = cpu_s() - before, time.perf_counter() - began
    requests = load.clients * load.requests_each
    steps = _NODES_OF_A_ROLE * load.output_tokens * (load.requests_each == 1)  # others are the request's
    counts = [requests, prompt_tokens, requests * load.output_tokens, steps, 2 * _NODES_OF_A_ROLE * wall_s]
    return counts, spent_s.tolist()


async def _chat(port: int, load: _Load) -> int:
    """Streams one answer, and gives the tokens of its prompt."""
    messages = [{"role": "user", "content": " ".join(random.choices(_WORDS, k=load.words))}]
    fields = {"messages": messages, "max_tokens": load.output_tokens, "ignore_eos": True, "stream": True}
    body = json.dumps(fields | {"stream_options": {"include_usage": True}}).encode()
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    with contextlib.closing(writer):
        head = "POST /v1/chat/completions HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json\r\n"
        writer.write(f"{head}Connection: close\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body)
        reply = await reader.read()
    events = [line[6:] for line in reply.splitlines() if line.startswith(b"data: {")]
    usage = json.loads(events[-1]).get("usage") if events else None
    if not usage or usage["completion_tokens"] != load.output_tokens:
        raise RuntimeError(f"a stream was cut short: {reply[-300:]!r}")
    return int(usage["prompt_tokens"])
