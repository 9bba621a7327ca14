"""What dividing a node between ranks does to each one's memory, and to the node's speed."""

from typing import Any

import psutil

from scripts.measure.running import Server, idle_shares, medians, running
from scripts.measure.servers import MIB

_ONE_NODE = "--mixed-nodes=1", "--num-gpu-blocks-override=1024"
_TENSOR, _PIPELINE = "--tensor-parallel-size", "--pipeline-parallel-size"


def memory(model: str) -> dict[str, Any]:
    """MiB in each rank of a mixed node that has served a prompt. The model's heads must divide by 3."""
    layouts = {
        "one rank": [],
        "tensor 3": [f"{_TENSOR}=3"],
        "pipeline 2": [f"{_PIPELINE}=2"],
        "tensor 3, pipeline 2": [f"{_TENSOR}=3", f"{_PIPELINE}=2"],
    }
    figures = {}
    for name, flags in layouts.items():
        with running("serve", model, *_ONE_NODE, *flags, "--node-timeout-s=60") as server:
            server.stream(64, 4)
            figures[name] = [_memory_of(rank) for rank in _ranks(server)]
    return figures


def speed(model: str) -> dict[str, Any]:
    """Tokens a second of a mixed node, whole and divided, on the same cores. Medians of 3 rounds."""
    layouts = {
        "one rank, one thread": ["--threads=1"],
        "one rank": [],
        "pipeline 2": [f"{_PIPELINE}=2"],
        "tensor 3": [f"{_TENSOR}=3"],
        "tensor 3, sequence": [f"{_TENSOR}=3", "--enable-sequence-parallel"],
    }
    rounds: dict[str, list[dict[str, float]]] = {name: [] for name in layouts}
    for _ in range(3):
        for name, flags in layouts.items():
            with running("serve", model, *_ONE_NODE, *flags) as server:
                rounds[name].append(_speeds(server))
    return {name: medians(runs) for name, runs in rounds.items()}


def _ranks(server: Server) -> list[psutil.Process]:
    (leader,) = server.node_processes()
    return [leader, *(child for child in leader.children() if "splitserve.engine.ranks" in child.cmdline())]


def _memory_of(rank: psutil.Process) -> dict[str, float]:
    """The pool's pages are resident only once they are used, so that is its size."""
    maps = rank.memory_maps()
    pool = [each for each in maps if "splitserve-kv" in each.path]
    weights = sum(each.rss for each in maps if "/splitserve/weights/" in each.path)
    rest = rank.memory_info().rss - weights - sum(each.rss for each in pool)
    return {"weights": weights / MIB, "pool": sum(each.size for each in pool) / MIB, "rest": rest / MIB}


def _speeds(server: Server) -> dict[str, float]:
    server.stream(64, 4)
    (long,), (single,) = server.stream(1024, 1), server.stream(8, 65)
    times = sorted(at for reply in server.stream(4, 32, count=32, at_once=32) for at in reply.arrivals)
    return {
        "prompt": 1024 / long.ttft,
        "one_stream": 1 / single.tpot,
        "32_streams": len(times) / (times[-1] - times[0]),
        "idle_share_of_a_core": sum(idle_shares(_ranks(server), 2)),
    }
