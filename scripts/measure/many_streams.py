"""Many streams at once through the real API and coordinator, on scripted nodes."""

import asyncio
import contextlib
import http.client
import io
import itertools
import json
import math
import multiprocessing
import time
from types import SimpleNamespace
from typing import Any, NamedTuple

import psutil

from scripts.measure.running import free_port, fresh_prompt, running
from scripts.measure.scripted_node import MOST_SEQUENCES, revision_of, run_scripted_node, scripted_token
from splitserve.process.open_files import allow_connections

_PATIENCE_S = 240


class _Stream(NamedTuple):
    reply: bytes
    first_at: float
    last_at: float


def streams(model: str, count: int = 1500, tokens: int = 400, step_s: float = 0.05) -> dict[str, Any]:
    """1,500 streams at once on scripted nodes, with every token of each checked."""

    revision, port = revision_of(model), free_port()
    roles = ["prefill", *["decode"] * math.ceil(count / MOST_SEQUENCES)]
    allow_connections(count)
    with contextlib.ExitStack() as stack:
        for role in roles:
            arguments = role, f"127.0.0.1:{port}", revision, step_s
            node = multiprocessing.get_context("spawn").Process(target=run_scripted_node, args=arguments)
            node.start()
            stack.callback(node.join)
            stack.callback(node.kill)
        flags = f"--control-port={port}", f"--min-nodes={len(roles)}", "--api-server-count=1"  # as in `serve`
        server = stack.enter_context(running("coordinator", model, *flags))
        family = [server.process, *server.process.children(recursive=True)]
        cpu_s, began = -_cpu_s(family), time.perf_counter()
        ended = asyncio.run(_stream_all(server.port, count, tokens))
        cpu_s, wall_s = cpu_s + _cpu_s(family), time.perf_counter() - began
        cluster, resident = server.cluster(), sum(process.memory_info().rss for process in family)
    whole = [_tokens(s.reply) == [scripted_token(n, at) for at in range(tokens)] for n, s in enumerate(ended)]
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


def _cpu_s(processes: list[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


async def _stream_all(port: int, count: int, tokens: int) -> list[_Stream]:
    return await asyncio.gather(*(_stream(port, seed, tokens) for seed in range(count)))


async def _stream(port: int, seed: int, tokens: int) -> _Stream:
    """It only collects bytes, so that the client is not what is measured. It counts from its first token."""
    fields = {"prompt": fresh_prompt(32), "max_tokens": tokens, "seed": seed}
    body = json.dumps(fields | {"ignore_eos": True, "stream": True, "return_token_ids": True}).encode()
    head = (
        b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: %d\r\n\r\n"
    )
    reply, first_at = bytearray(), math.inf
    with contextlib.suppress(OSError):  # which a timeout is too; the stream then counts as lost
        async with asyncio.timeout(_PATIENCE_S):
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            with contextlib.closing(writer):
                writer.write(head % len(body) + body)
                while data := await reader.read(1 << 16):
                    reply += data
                    if first_at == math.inf and b"data: {" in reply:
                        first_at = time.perf_counter()
    now = time.perf_counter()
    return _Stream(bytes(reply), min(first_at, now), now)


def _tokens(reply: bytes) -> list[int] | None:
    """None unless the stream was closed properly."""
    response = http.client.HTTPResponse(SimpleNamespace(makefile=lambda _: io.BytesIO(reply)))
    try:
        response.begin()
        events = [line[6:] for line in response.read().splitlines() if line.startswith(b"data: ")]
    except (http.client.HTTPException, OSError):
        return None
    if events[-1:] != [b"[DONE]"]:
        return None
    choices = (choice for event in events[:-1] for choice in json.loads(event).get("choices", ()))
    return [token for choice in choices for token in choice["token_ids"] or ()]
