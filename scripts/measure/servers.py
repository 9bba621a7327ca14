"""Measurements of `splitserve serve` with one prefill and one decode node."""

import statistics
import tempfile
import time
from typing import Any

from huggingface_hub.constants import HF_HUB_CACHE

from scripts.measure.running import pss_mib, running

SPLIT = ("--prefill-nodes=1", "--decode-nodes=1")
MIB = 1 << 20


def handoff(model: str) -> dict[str, Any]:
    """The gap from the first token to the second after a 1,024-token prompt, in decode steps."""
    figures = {}
    for transport in ("shm", "zmq"):
        with running("serve", model, *SPLIT, f"--transport={transport}") as server:
            server.stream(32, 8)
            gaps = [reply.gaps for reply in server.stream(1024, 16, count=5)]
        figures[transport] = {
            "gap_ms": 1e3 * statistics.median(run[0] for run in gaps),
            "step_ms": 1e3 * statistics.median(gap for run in gaps for gap in run[1:]),
            "steps": statistics.median(run[0] / statistics.median(run[1:]) for run in gaps),
        }
    return figures


def start(model: str) -> dict[str, Any]:
    """Seconds to ready with the model downloaded: with no compiled kernels or packed weights, then with."""
    seconds: dict[str, list[float]] = {"cold_s": [], "warm_s": []}
    for _ in range(3):
        with tempfile.TemporaryDirectory() as cache:
            env = {"XDG_CACHE_HOME": cache, "HF_HUB_CACHE": HF_HUB_CACHE}
            for times in seconds.values():
                started = time.perf_counter()
                with running("serve", model, *SPLIT, env=env):
                    times.append(time.perf_counter() - started)
    return {name: statistics.median(times) for name, times in seconds.items()}


def memory(model: str) -> dict[str, Any]:
    """The weights' share of memory, and the cluster's memory after every 400 of 2,000 requests.

    The pools are small, so that they are full early: a pool's pages count only once they have been used.
    """
    with running("serve", model, *SPLIT, "--num-gpu-blocks-override=128") as server:
        totals = []
        for _ in range(5):
            server.stream(8, 10, count=400, at_once=16)
            totals.append(pss_mib(server.processes()))
        nodes = server.node_processes()
        maps = [[m for m in node.memory_maps() if "/splitserve/weights/" in m.path] for node in nodes]
    weights = {
        "resident_in_each_node": [sum(m.rss for m in node) / MIB for node in maps],
        "pss_of_both": sum(m.pss for node in maps for m in node) / MIB,
    }
    return {"weights_mib": weights, "total_pss_mib": totals}
