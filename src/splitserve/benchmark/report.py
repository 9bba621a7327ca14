"""A result as text for a terminal."""

from collections.abc import Iterator
from typing import Any

from splitserve.benchmark.metrics import percentile_name
from splitserve.benchmark.options import BenchOptions

_TOTALS = {
    "completed": "Successful requests",
    "failed": "Failed requests",
    "rejected": "  of which rejected with 429",
    "duration": "Benchmark duration (s)",
    "total_input_tokens": "Total input tokens",
    "total_output_tokens": "Total generated tokens",
    "request_throughput": "Request throughput (req/s)",
    "request_goodput": "Request goodput (req/s)",
    "output_throughput": "Output token throughput (tok/s)",
    "total_token_throughput": "Total token throughput (tok/s)",
    "max_concurrent_requests": "Peak concurrent requests",
}
_TITLES = {
    "ttft": "First token (TTFT)",
    "ttst": "First to second (TTST)",
    "tpot": "Per output token (TPOT)",
    "itl": "Between tokens (ITL)",
    "e2el": "End to end (E2EL)",
    "client_queue_time": "Queued in the client",
}
_SEARCH_ADVICE = {
    "tolerance": "",
    "max_trials": "The search ran out of trials: raise --max-trials, or start nearer with --request-rate.",
    "too_few_requests": "The limit is higher, as the server took all requests at once. Raise --num-prompts.",
    "missed_when_idle": "Too many requests missed it with the server to themselves for a lower rate to help.",
}
_BUNDLED_FROM = 1.1
_LATE_FROM_MS = 100


def format_result(result: dict[str, Any], options: BenchOptions) -> str:
    lines = _search(result) if options.find_max_rate else []
    lines += [
        f"{title + ':':<34}{_figure(result[key])}"
        for key, title in _TOTALS.items()
        if result[key] is not None and (result[key] or key != "rejected")
    ]
    if result["slo_attainment"] is not None:
        lines.append(f"{'Within every limit (%):':<34}{_figure(100 * result['slo_attainment'])}")
    columns = ["mean", "median", *map(percentile_name, options.percentiles), "max"]
    lines += ["", f"{'Latency (ms)':<24}" + "".join(f"{column:>11}" for column in columns)]
    for metric in options.percentile_metrics:
        figures = (_figure(result[f"{column}_{metric}_ms"]) for column in columns)
        lines.append(f"{_TITLES[metric]:<24}{''.join(figures)}")
    if notes := list(_notes(result, options)):
        lines += ["", *notes]
    return "\n".join(lines)


def _search(result: dict[str, Any]) -> list[str]:
    titles = ("Requests/s", "Within (%)", "Rejected", "Errors", "SLO")
    lines = ["".join(f"{title:>11}" for title in titles)]
    for trial in result["trials"]:
        counts = (100 * trial["attainment"], trial["rejected"], trial["failed"] - trial["rejected"])
        verdict = "met" if trial["slo_met"] else "missed"
        lines.append(f"{trial['request_rate']:>11.4g}{''.join(map(_figure, counts))}{verdict:>11}")
    best = result["max_request_rate"]
    found = f"The highest rate that met the SLO is {best:.4g} requests/s." if best else "No rate met the SLO."
    advice = _SEARCH_ADVICE[result["search_ended_by"]]
    return [*lines, "", f"{found} {advice}".rstrip(), "", f"At {result['request_rate']:.4g} requests/s:"]


def _verdict(result: dict[str, Any]) -> str:
    slo = result["slo"]
    misses = [
        f"{count} over {name.upper()} {slo[f'{name}_ms']:g} ms"
        for name, count in result["slo_misses"].items()
    ]
    others = {"rejected": result["rejected"], "with errors": result["failed"] - result["rejected"]}
    misses += [f"{count} {what}" for what, count in others.items() if count]
    return (
        f"SLO {'met' if result['slo_met'] else 'NOT met'}: {100 * result['slo_attainment']:.4g}% were within "
        f"it, and {slo['percentile']:g}% must be. Of {result['num_prompts']} requests: {', '.join(misses)}."
    )


def _figure(value: float | None) -> str:
    return f"{'-' if value is None else format(value, 'd' if isinstance(value, int) else '.2f'):>11}"


def _notes(result: dict[str, Any], options: BenchOptions) -> Iterator[str]:
    if result["slo"]:
        yield _verdict(result)
    for failure in result["failures"]:
        yield f"{failure['count']} failed with {failure['reason']}, such as: {failure['example']}"
    if (result["tokens_per_chunk"] or 0) > _BUNDLED_FROM:
        yield f"Chunks held {result['tokens_per_chunk']:.1f} tokens each. ITL and TTST are between chunks."
    if result["total_cached_tokens"]:
        # A chat template's opening is common to all prompts, whatever the seed.
        shared = options.random_prefix_len or options.chat or result["trace"]["has_prefixes"]
        unasked = options.seed is not None and not shared
        advice = " If it has seen these prompts before, change --seed or leave it out." if unasked else ""
        yield f"The server took {result['total_cached_tokens']} prompt tokens from its cache.{advice}"
    late_ms = result["max_client_queue_time_ms"] or 0
    if late_ms > _LATE_FROM_MS and result["request_rate"] != "inf":
        cause = "--max-concurrency held them back" if options.max_concurrency else "this client fell behind"
        yield f"Requests were sent up to {late_ms:.0f} ms late: {cause}. The latencies leave that wait out."


def format_comparison(result: dict[str, Any]) -> str:
    bounds_title = f"{result['confidence']:g}% interval"
    lines = [f"{'':<16}{'Base':>11}{'New':>11}{'Change':>12}{bounds_title:>22}"]
    for name, row in result["figures"].items():
        unit = " pt" if name == "error_percent" else "%"
        change, bounds = f"{row['change']:+.1f}{unit}", "{:+.1f} to {:+.1f}".format(*row["change_interval"])
        figures = f"{_figure(row['base'])}{_figure(row['new'])}{change:>12}{bounds + unit:>22}"
        lines.append(f"{name:<16}{figures}  {row['verdict'] if row['judged'] else ''}".rstrip())
    limit = f"worse by more than {result['threshold']:g}%"
    passed = f"Passed: nothing is clearly {limit}."
    verdict = passed if result["passed"] else f"FAILED, as {limit}: {', '.join(result['regressions'])}."
    return "\n".join([*lines, "", *result["notes"], verdict])
