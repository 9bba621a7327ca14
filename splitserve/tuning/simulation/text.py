"""A simulation's result for the terminal."""

from typing import Any

from splitserve.client.connection import printable

LATENCIES = {"ttft": "First token", "tpot": "Mean gap", "longest_gap": "Longest gap", "e2el": "Whole answer"}


def provenance(result: dict[str, Any]) -> str:
    trace = result["trace"]
    rate = f"at {trace['request_rate']:.3g} a second" if trace["request_rate"] else "all at once"
    basis = "ESTIMATED from data sheets" if result["estimated"] else "from a measured profile"
    lines = [
        f"{result['model']}, simulated with speeds {basis}",
        f"{trace['name']}: {trace['requests']:,} requests {rate}, "
        f"{trace['mean_input_tokens']:,.0f} tokens in and {trace['mean_output_tokens']:,.0f} out on average",
    ]
    return "\n".join([*lines, *trace["notes"]])


def limits_ms(slo: dict[str, Any]) -> dict[str, float | None]:
    return {"ttft": slo["ttft_ms"], "tpot": slo["tpot_ms"], "longest_gap": slo["itl_ms"], "e2el": None}


def latency_table(figures: dict[str, Any], slo: dict[str, Any]) -> str:
    limits = limits_ms(slo)
    lines = [f"{'ms':14}{'median':>10}{'p95':>10}{'p99':>10}{'limit':>10}"]
    for name, label in LATENCIES.items():
        values = [*(figures[f"{rank}_{name}_ms"] for rank in ("median", "p95", "p99")), limits[name]]
        lines.append(f"{label:14}" + "".join(f"{'-':>10}" if v is None else f"{v:10,.1f}" for v in values))
    return "\n".join(lines)


def format_simulation(result: dict[str, Any]) -> str:
    busy = ", ".join(f"{role} {share:.0%}" for role, share in result["busy"].items())
    lines = [
        provenance(result),
        result["deployment"]["summary"],
        "",
        latency_table(result, result["slo"]),
        "",
    ]
    lines.append(
        f"Served {result['completed']:,} and refused {result['refused']:,}. Nodes were stepping: {busy}."
    )
    if result["draft_tokens"]:
        lines.append(
            f"{result['accepted_tokens']:,} of {result['draft_tokens']:,} drafted tokens were accepted."
        )
    if result["attainment"] is not None:
        verdict, target = "meets" if result["slo_met"] else "misses", result["slo"]["percentile"]
        lines.append(
            f"{result['attainment']:.1%} met every limit, which {verdict} the target of {target:g}%."
        )
    return printable("\n".join(lines))
