"""The commands that start a deployment."""

import shlex

from splitserve.tuning.simulation.deployment import Deployment
from splitserve.tuning.simulation.scenario import Scenario

_KEY = "--cluster-key-file cluster.key"


def command_of(deployment: Deployment, scenario: Scenario) -> str:
    """One line if `serve` can start it all. Otherwise the coordinator's, and one for each kind of node."""
    options, slo = scenario.options, scenario.slo
    limits = {"ttft": slo.ttft_s, "tpot": slo.tpot_s, "itl": slo.itl_s}
    flags = [f"--slo-{name}-ms {1000 * limit_s:.10g}" for name, limit_s in limits.items() if limit_s]
    for name, value, usual in (
        ("slo-percentile", f"{options.slo_percentile:g}", "95"),
        ("placement", deployment.placement, "adaptive"),
        ("max-num-batched-tokens", deployment.max_num_batched_tokens, None),
        ("max-num-seqs", options.max_num_seqs, 256),
        ("quantization", options.quantization, None),
        ("revision", options.revision, None),
    ):
        flags += [f"--{name} {shlex.quote(str(value))}"] * (value != usual)
    planned = ("--max-num-seqs=", *["--max-num-batched-tokens="] * bool(deployment.max_num_batched_tokens))
    flags += [shlex.quote(flag) for flag in deployment.groups[0].device.flags if not flag.startswith(planned)]
    model = shlex.quote(scenario.model)
    if deployment.on_one_host:
        counts = (f"--{group.role}-nodes {group.nodes}" for group in deployment.groups)
        return " ".join(["splitserve serve", model, *counts, *flags])
    lines = [" ".join(["splitserve coordinator", model, *flags, f'--control-host "$COORDINATOR" {_KEY}'])]
    for role, nodes, device, _ in deployment.groups:
        card, unit = ("", "hosts") if device.cores else (' --device "cuda:$GPU"', "GPUs")
        where = " ".join(f"on each of {nodes} {device.name} {unit}".split())
        lines.append(
            f'splitserve node --role {role} --coordinator "$COORDINATOR:8100" {_KEY}{card}  # {where}'
        )
    return "\n".join(lines)
