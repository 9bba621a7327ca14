"""Which nodes `serve` starts, and how it divides the cores or GPUs between them."""

import contextlib
import math
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from kv_transfer.protocol.messages import Role
from paged_engine.core.errors import SetupError
from paged_engine.options import EngineOptions
from paged_engine.weight_room import may_use_gpu


class NodePlan(NamedTuple):
    role: Role
    threads: int
    gpu: int | None = None
    gpu_share: float = 1.0
    """Of that card's memory, if nodes share it."""


class Layout(NamedTuple):
    nodes: list[NodePlan]
    remark: str | None = None
    """Why it is not what the operator may expect."""


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):  # no cgroup, or "max"
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores


def usable_gpus(engine: EngineOptions) -> list[int]:
    """The cards that the options allow. Torch is asked in another process, and only if there is a driver."""
    if engine.kernels == "cpu" or not may_use_gpu(engine):
        return []
    if index := engine.device.partition(":")[2]:
        return [int(index)]
    question = "import torch; print(torch.cuda.device_count() if torch.cuda.is_available() else 0)"
    answer = subprocess.run([sys.executable, "-P", "-c", question], stdout=subprocess.PIPE, text=True)
    return list(range(int(answer.stdout.split()[-1]))) if answer.returncode == 0 else []


def lay_out(
    prefill: int | None,
    decode: int | None,
    mixed: int | None,
    cores: int,
    threads: int | None,
    gpus: Sequence[int] = (),
) -> Layout:
    unit, units = ("GPU", len(gpus)) if gpus else ("core", cores)
    remark = None
    if prefill is None and decode is None and mixed is None:
        if units > 1:
            prefill = decode = 1
        else:
            mixed, remark = (
                1,
                f"Starting one mixed node: a single {unit} cannot be divided between two phases.",
            )
    roles = _roles({"prefill": prefill or 0, "decode": decode or 0, "mixed": mixed or 0})
    if len(roles) > units:
        remark = f"More nodes than {unit}s ({len(roles)} on {units}): they will slow each other down."
    elif len(roles) < len(gpus):
        remark = f"A node uses one GPU, so {len(gpus) - len(roles)} of {len(gpus)} are idle."
    each, spare = divmod(cores, len(roles))
    # Spare cores go to the first nodes, which read prompts and so gain most from them.
    nodes = [NodePlan(role, threads or max(each + (index < spare), 1)) for index, role in enumerate(roles)]
    if gpus:
        cards = [gpus[index % len(gpus)] for index in range(len(nodes))]
        nodes = [n._replace(gpu=c, gpu_share=1 / cards.count(c)) for n, c in zip(nodes, cards, strict=True)]
    return Layout(nodes, remark)


def _roles(counts: dict[Role, int]) -> list[Role]:
    missing = [] if counts["mixed"] else [role for role in ("prefill", "decode") if not counts[role]]
    if missing:
        flags = " ".join(f"--{role}-nodes 1" for role in missing)
        raise SetupError(f"No node would do {' or '.join(missing)}. Add {flags}, or --mixed-nodes 1.")
    return [role for role, count in counts.items() for _ in range(count)]
