"""Which nodes `serve` starts, and how it divides the cores between them."""

import contextlib
import math
import os
from pathlib import Path
from typing import NamedTuple

from kv_transfer.protocol.messages import Role
from paged_engine.core.errors import SetupError


class NodePlan(NamedTuple):
    role: Role
    threads: int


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


def lay_out(
    prefill: int | None, decode: int | None, mixed: int | None, cores: int, threads: int | None
) -> Layout:
    remark = None
    if prefill is None and decode is None and mixed is None:
        if cores > 1:
            prefill = decode = 1
        else:
            mixed, remark = 1, "Starting one mixed node: a single core cannot be divided between two phases."
    counts: dict[Role, int] = {"prefill": prefill or 0, "decode": decode or 0, "mixed": mixed or 0}
    if not counts["mixed"]:
        missing = [role for role in ("prefill", "decode") if not counts[role]]
        if missing:
            flags = " ".join(f"--{role}-nodes 1" for role in missing)
            raise SetupError(f"No node would do {' or '.join(missing)}. Add {flags}, or --mixed-nodes 1.")
    roles = [role for role, count in counts.items() for _ in range(count)]
    if len(roles) > cores:
        remark = f"{len(roles)} nodes share {cores} cores, so they will slow each other down."
    each, spare = divmod(cores, len(roles))
    # Spare cores go to the first nodes, which read prompts and so gain most from them.
    nodes = [NodePlan(role, threads or max(each + (index < spare), 1)) for index, role in enumerate(roles)]
    return Layout(nodes, remark)
