"""Sends the heaviest requests that the limits allow, and some past them, each beside a live stream.

    python -m scripts.heavy [--only TEXT] [-- FLAGS OF SERVE]

The model is tiny and random, with SmolLM2's vocabulary, so that what is measured is the server's own work. It
exits with 1 if the stream paused, a node was lost, a process grew or a refusal took longer than is allowed.
"""

import argparse
import asyncio
import contextlib
import io
import json
import math
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import aiohttp
import psutil

from scripts.heavy import cases
from scripts.heavy.cases import CONTEXT, VOCABULARY, Case
from scripts.heavy.watch import GUIDED, PLAIN, Memory, Neighbour
from scripts.measure.running import Server, running
from splitserve.options import DEFAULT_MODEL
from tests.support.api.stalled import stalled_bodies
from tests.support.engine.tiny_models import TINY_LLAMA

LONGEST_PAUSE_S = 0.25
MOST_GROWTH_BYTES = 500_000_000
SLOWEST_REFUSAL_S = 1.0

_CONFIG = TINY_LLAMA | {"model_type": "llama", "vocab_size": VOCABULARY, "max_position_embeddings": CONTEXT}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", default="", help="Run the cases whose names match this regex.")
    parser.add_argument("flags", nargs="*", help="For `splitserve serve`.")
    arguments = parser.parse_args()
    wanted = re.compile(arguments.only).search
    with _serving(arguments.flags) as server:
        memory = Memory(server)
        print(f"{'':62} {'pause, s':>8} {'tokens/s':>8} {'MB':>4} {'s':>5}  outcome")
        passed = [_beside_a_stream(server, memory, *load) for load in _loads(server) if wanted(load[0])]
    print(f"{sum(passed)} of {len(passed)} passed")
    return 0 if all(passed) else 1


@contextlib.contextmanager
def _serving(flags: list[str]) -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(_CONFIG))
        model = folder, f"--tokenizer={DEFAULT_MODEL}", "--load-format=dummy", "--tool-call-parser=hermes"
        with running("serve", *model, "--device=cpu", "--kv-cache-memory-bytes=128M", *flags) as server:
            yield server


def _loads(server: Server) -> Iterator[tuple[str, Callable[[], str], bool]]:
    """Each one's name, what sends it and words the outcome, and whether a guided stream runs beside it."""
    yield "nothing", lambda: time.sleep(2) or "", True
    for case in cases.heavy():
        yield case.name, partial(_send, server, case.path, case.body, case.seconds), case.guided
    for count, size in ((1100, 1000), (200, 8_000_000)):
        yield f"{count:,} stalled bodies of {size:,} bytes", partial(_stall, server, count, size), False
    _cap_memory(server)
    for case in cases.past_limits():
        yield f"past the limit: {case.name}", partial(_refused, server, case, case.body), False


def _beside_a_stream(
    server: Server, memory: Memory, name: str, load: Callable[[], str], guided: bool
) -> bool:
    before = _members(server)
    neighbours = [Neighbour(server.url, fields) for fields in [PLAIN] + [GUIDED] * guided]
    with memory.watching():
        began = time.monotonic()
        outcome = load()
        seconds = time.monotonic() - began
        while server.cluster()["requests"] > len(neighbours):
            time.sleep(0.1)
        time.sleep(0.2)  # for what is freed after the answer
        pauses = [neighbour.finish() for neighbour in neighbours]
    longest_s = max(each.longest_s for each in pauses)
    problems = ["PAUSED"] * (longest_s > LONGEST_PAUSE_S) + ["GREW"] * (memory.growth > MOST_GROWTH_BYTES)
    problems += ["LOST A NODE"] * (_members(server) != before)
    figures = f"{longest_s:8.3f} {pauses[0].tokens_per_s:8.0f} {memory.growth / 1e6:4.0f} {seconds:5.1f}"
    print(f"{name:62} {figures}  {' '.join([*problems, outcome])}", flush=True)
    return not problems and not outcome.startswith("FAILED")


def _members(server: Server) -> tuple[object, ...]:
    cluster = server.cluster()
    nodes = sorted(node["pid"] for node in cluster["nodes"])
    return nodes, cluster["coordinator_pid"], cluster["failovers"], cluster["failed_transfers"]


def _send(server: Server, path: str, body: bytes, seconds: float) -> str:
    size, tail = 0, b""

    async def exchange() -> int:
        nonlocal size, tail
        async with (
            server.connection.session(aiohttp.ClientTimeout(seconds, ceil_threshold=math.inf)) as session,
            session.post(server.url + path, data=io.BytesIO(body)) as response,
        ):
            while piece := await response.content.readany():
                size, tail = size + len(piece), (tail + piece)[-2000:]
        return response.status

    try:
        status = asyncio.run(exchange())
    except TimeoutError:
        return f"the client left, with {size:,} bytes"
    error = re.search(rb'"error":\{.*?"message":"(.{1,90})', tail)
    failed = "FAILED " * (status >= 500)
    return f"{failed}{status}, {error[1].decode() if error else f'{size:,} bytes'}"


def _refused(server: Server, case: Case, body: bytes) -> str:
    began = time.monotonic()
    outcome = _send(server, case.path, body, case.seconds)
    in_time = time.monotonic() - began <= SLOWEST_REFUSAL_S
    return outcome if in_time and outcome.startswith("4") else f"FAILED {outcome}"


def _stall(server: Server, count: int, size: int) -> str:
    with stalled_bodies(server.url, count, size):
        outcome = _send(server, cases.COMPLETIONS, b'{"prompt": "hi"}', 5)
    return f"another request got {outcome}" if outcome.startswith("200") else f"FAILED {outcome}"


def _cap_memory(server: Server) -> None:
    cluster = server.cluster()
    for pid in [each["pid"] for each in cluster["api_servers"]] or [cluster["coordinator_pid"]]:
        process = psutil.Process(pid)
        process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + MOST_GROWTH_BYTES,) * 2)


if __name__ == "__main__":
    sys.exit(main())
