"""Placements compared on 16 simulated nodes, each one core of the machine that the docs' figures are from."""

from typing import Any

from coordinator.settings import ClusterOptions
from kv_transfer.protocol.messages import Role
from paged_engine.core.cost_model import CostModel
from scripts.measure.loads import CHAT, LIMITS, SLO, WORKLOADS, Mix, arrivals
from splitserve.tuning.simulation.cluster import Arrival, VirtualCluster
from splitserve.tuning.simulation.node import NodeSpec

ONE_CORE = CostModel(step_s=0.0135, token_s=0.0025, pair_s=1.4e-6, sequence_s=0.0007, read_s=1.1e-6)
NODES = 16
SECONDS = 240


def run(roles: list[Role], load: list[Arrival], step_tokens: int = 512, **options: Any) -> dict[str, float]:
    specs = [
        NodeSpec(role, {1: ONE_CORE}, 4096, 368_640, 5.0, max_num_batched_tokens=step_tokens, step_noise=0.1)
        for role in roles
    ]
    outcomes = VirtualCluster(specs, ClusterOptions(**options)).replay(load)
    met, admitted = sum(o.meets(SLO) for o in outcomes), sum(not o.refused for o in outcomes)
    return {"goodput": met / load[-1].at_s, "of_all": met / len(load), "of_admitted": met / admitted}


def offered(phases: list[Mix], share: float, seconds: float = SECONDS) -> list[Arrival]:
    return arrivals(phases, [share * NODES * mix.capacity(ONE_CORE) for mix in phases], seconds)


def split(prefill: int) -> list[Role]:
    return ["prefill" if number < prefill else "decode" for number in range(NODES)]


def placements(_model: str) -> dict[str, Any]:
    """Simulated goodput of 16 nodes, adaptive and fixed, when offered 90% of what their arithmetic allows.

    Every fixed set-up has the SLO's admission too. Mixed nodes are also tried without, at four step budgets.
    """
    figures = {}
    for name, phases in WORKLOADS.items():
        load, mixed = offered(phases, 0.9), ["mixed"] * NODES
        splits = {count: run(split(count), load, placement="split", **LIMITS) for count in range(2, NODES)}
        best = max(splits, key=lambda count: splits[count]["goodput"])
        tuned = [run(mixed, load, budget) for budget in (24, 32, 48, 512)] + [run(mixed, load, **LIMITS)]
        figures[name] = {
            "adaptive": run(split(NODES // 2), load, **LIMITS),
            "best_split": splits[best] | {"prefill_nodes": best},
            "best_mixed": max(tuned, key=lambda result: result["goodput"]),
        }
    return figures


def overload(_model: str) -> dict[str, Any]:
    """Simulated goodput of 16 adaptive nodes, from half of their capacity to ten times it."""
    shares = (0.5, 0.8, 1, 1.5, 3, 10)
    return {f"{share:g}x": run(split(NODES // 2), offered([CHAT], share, 120), **LIMITS) for share in shares}
