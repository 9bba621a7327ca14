"""Adaptive placement and admission beside the fixed set-ups, on real servers that have the same cores."""

import contextlib
import http.client
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any

from scripts.measure.loads import CHAT, LIMITS, ONE_CORE, SLO, WORKLOADS, Mix, arrivals
from scripts.measure.running import Server, fresh_prompt, request_body, running
from splitserve.cli.flags import flag_of
from splitserve.launch.layout import usable_cores
from splitserve.simulation.cluster import Arrival

SLO_FLAGS = [f"{flag_of(name)}={value}" for name, value in LIMITS.items()]
SETUPS = {
    "adaptive": SLO_FLAGS,
    "split": ["--placement=split", *SLO_FLAGS],
    "mixed": ["--mixed-nodes=1", *SLO_FLAGS],
    "mixed_no_slo": ["--mixed-nodes=1", "--max-num-batched-tokens=48"],
}
_POOL = "--kv-cache-memory-bytes=1G"


def goodput(model: str) -> dict[str, Any]:
    """Requests a second that meet every limit, when 80% of what the arithmetic allows is offered.

    The set-ups take turns at the same 40 s of arrivals, twice. The one with no SLO has its steps tuned to it.
    """
    figures: dict[str, Any] = {}
    with contextlib.ExitStack() as stack:
        servers = {
            name: stack.enter_context(running("serve", model, _POOL, *f)) for name, f in SETUPS.items()
        }
        for workload, phases in WORKLOADS.items():
            runs: dict[str, list[float]] = {name: [] for name in servers}
            for seed, order in enumerate((list(servers), reversed(servers))):
                for name in order:
                    runs[name].append(_replay(servers[name], _offered(phases, 0.8, 40, seed))["goodput"])
            figures[workload] = {name: statistics.mean(results) for name, results in runs.items()}
    return figures


def lone_stream(model: str) -> dict[str, Any]:
    """Tokens a second of one stream, adaptive and on one mixed node. Medians of 7 in turn."""
    with running("serve", model, *SLO_FLAGS) as adaptive, running("serve", model, "--mixed-nodes=1") as mixed:
        times = [
            [server.token_times(fresh_prompt(128), 64) for server in (adaptive, mixed)] for _ in range(7)
        ]
    rates = [
        statistics.median(63 / (each[-1] - each[0]) for each in runs) for runs in zip(*times, strict=True)
    ]
    return {"adaptive": rates[0], "mixed": rates[1], "ratio": rates[0] / rates[1]}


def overload(model: str) -> dict[str, Any]:
    """An adaptive server's goodput, and its memory after each 40 s, at 0.8 to 10 times its capacity."""
    figures = {}
    with running("serve", model, "--num-gpu-blocks-override=1024", *SLO_FLAGS) as server:
        for name, share in (("0.8x", 0.8), ("1.2x", 1.2), ("3x", 3), ("10x", 10), ("10x_again", 10)):
            result = _replay(server, _offered([CHAT], share, 40))
            memory = sum(
                process.memory_full_info().pss for process in server.process.children(recursive=True)
            )
            figures[name] = result | {"memory_mib": memory / 2**20}
    return figures


def _offered(phases: list[Mix], share: float, seconds: float, seed: int = 0) -> list[Arrival]:
    return arrivals(
        phases, [share * usable_cores() * mix.capacity(ONE_CORE) for mix in phases], seconds, seed
    )


def _replay(server: Server, load: list[Arrival]) -> dict[str, float]:
    """Goodput is over the time until the last answer, so a queue that outlasts the arrivals gains nothing."""
    with ThreadPoolExecutor(256) as threads:
        began, answers = time.perf_counter(), []
        for arrival in load:
            time.sleep(max(began + arrival.at_s - time.perf_counter(), 0))
            answers.append(threads.submit(_meets_limits, server, arrival))
    seconds = time.perf_counter() - began
    admitted = [met for answer in answers if (met := answer.result()) is not None]
    met = sum(admitted)
    return {"goodput": met / seconds, "of_all": met / len(load), "of_admitted": met / len(admitted)}


def _meets_limits(server: Server, arrival: Arrival) -> bool | None:
    """None if it was refused."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port)) as link:
        sent = time.perf_counter()
        link.request("POST", "/v1/completions", request_body(arrival.prompt, arrival.output_tokens))
        response = link.getresponse()
        if response.status == 429:
            return None
        times = [time.perf_counter() for line in response if line.startswith(b"data: {")]
    if len(times) != arrival.output_tokens:
        raise RuntimeError(f"asked for {arrival.output_tokens} tokens, and got {len(times)}")
    gaps = [later - earlier for earlier, later in pairwise(times)]
    return not SLO.missed_by(times[0] - sent, statistics.mean(gaps), max(gaps))
