"""From a trace to a deployment, as docs/tuning.md walks it: python scripts/trace_to_deployment.py TRACE

It measures this machine, plans for the trace, and checks the plan against a real server if it fits here.
"""

import argparse
import shlex
import sys

import splitserve
from splitserve.launch.local_server import LocalServer

LIMITS = {"slo_ttft_ms": 3000, "slo_tpot_ms": 100}
TRAFFIC = {"input_scale": 0.1, "output_scale": 0.2, "request_rate": 1.5, "num_prompts": 90}
"""Scaled down to a small model on a few cores."""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", help="such as Azure's conversation trace")
    parser.add_argument("--port", type=int, default=8000)
    arguments = parser.parse_args()
    load = {"trace": arguments.trace, **TRAFFIC, **LIMITS}

    splitserve.profile(output="profile.json")
    plan = splitserve.plan(hardware="profile.json", output="plan.json", report="plan.html", **load)
    print(plan["verdict"])
    if (best := plan["recommendation"]) is None:
        return 4
    print(best["command"])
    if best["devices"] > 1:
        return 0

    with LocalServer(*shlex.split(best["command"])[1:], f"--port={arguments.port}") as server:
        result = splitserve.bench(base_url=server.url, output="bench.json", **load)
    print(f"Within the SLO: {best['attainment']:.0%} planned, {result['slo_attainment']:.0%} measured.")
    return 0 if result["slo_met"] else 4


if __name__ == "__main__":
    sys.exit(main())
