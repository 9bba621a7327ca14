"""A result as text for a terminal."""

from collections.abc import Iterator
from typing import Any

from splitserve.tuning.metrics import percentile_name
from splitserve.tuning.options import BenchOptions

_TOTALS = {
    "completed": "Successful requests",
    "failed": "Failed requests",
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
_BUNDLED_FROM = 1.1
_LATE_FROM_MS = 100


def format_result(result: dict[str, Any], options: BenchOptions) -> str:
    lines = [
        f"{title + ':':<34}{_figure(result[key])}"
        for key, title in _TOTALS.items()
        if result[key] is not None
    ]
    if options.goodput:
        lines.append(f"{'Within every limit (%):':<34}{_figure(100 * result['slo_attainment'])}")
    columns = ["mean", "median", *map(percentile_name, options.metric_percentiles), "max"]
    lines += ["", f"{'Latency (ms)':<24}" + "".join(f"{column:>11}" for column in columns)]
    for metric in options.percentile_metrics:
        figures = (_figure(result[f"{column}_{metric}_ms"]) for column in columns)
        lines.append(f"{_TITLES[metric]:<24}{''.join(figures)}")
    if notes := list(_notes(result, options)):
        lines += ["", *notes]
    return "\n".join(lines)


def _figure(value: float | None) -> str:
    return f"{'-' if value is None else format(value, 'd' if isinstance(value, int) else '.2f'):>11}"


def _notes(result: dict[str, Any], options: BenchOptions) -> Iterator[str]:
    for failure in result["failures"]:
        yield f"{failure['count']} failed with {failure['reason']}, such as: {failure['example']}"
    if (result["tokens_per_chunk"] or 0) > _BUNDLED_FROM:
        yield f"Chunks held {result['tokens_per_chunk']:.1f} tokens each. ITL and TTST are between chunks."
    if result["total_cached_tokens"]:
        # A chat template's opening is common to all prompts, whatever the seed.
        unasked = options.seed is not None and not options.random_prefix_len and not options.chat
        advice = " If it has seen these prompts before, change --seed or leave it out." if unasked else ""
        yield f"The server took {result['total_cached_tokens']} prompt tokens from its cache.{advice}"
    late_ms = result["max_client_queue_time_ms"] or 0
    if late_ms > _LATE_FROM_MS and result["request_rate"] != "inf":
        cause = "--max-concurrency held them back" if options.max_concurrency else "this client fell behind"
        yield f"Requests were sent up to {late_ms:.0f} ms late: {cause}. The latencies leave that wait out."
