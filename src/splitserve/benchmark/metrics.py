"""Statistics over replies, under the names that `vllm bench serve` gives them."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from splitserve.benchmark.options import COMPARED, METRICS
from splitserve.benchmark.records import Reply

_SAMPLES: dict[str, Callable[[Reply], list[float]]] = {
    "ttft": lambda reply: [reply.ttft],
    "ttst": lambda reply: [second - reply.arrivals[0] for second in reply.arrivals[1:2]],
    "tpot": lambda reply: [] if reply.tpot is None else [reply.tpot],
    "itl": lambda reply: reply.gaps,
    "e2el": lambda reply: [reply.e2el],
    "client_queue_time": lambda reply: [reply.queued],
}
"""What one completed reply adds to each metric, in seconds. A reply of one chunk has no gaps."""


def meets(reply: Reply, limits_ms: Mapping[str, float]) -> bool:
    return reply.failure is None and all(
        sample <= limit / 1e3 for metric, limit in limits_ms.items() for sample in _SAMPLES[metric](reply)
    )


def summarise(
    replies: Sequence[Reply], percentiles: Sequence[float], limits_ms: Mapping[str, float]
) -> dict[str, Any]:
    """Failed replies add to the duration and to nothing else. A figure with no samples is None."""
    completed = [reply for reply in replies if reply.failure is None]
    duration = max(reply.ended for reply in replies) - min(reply.sent for reply in replies)
    read, written = sum(r.prompt_tokens for r in completed), sum(r.output_tokens for r in completed)
    good = sum(meets(reply, limits_ms) for reply in replies)
    result = {
        "duration": duration,
        "completed": len(completed),
        "failed": len(replies) - len(completed),
        "rejected": sum(reply.rejected for reply in replies),
        "failures": _failures(replies),
        "total_input_tokens": read,
        "total_cached_tokens": sum(reply.cached_tokens for reply in completed),
        "total_output_tokens": written,
        "tokens_per_chunk": written / sum(len(r.arrivals) for r in completed) if completed else None,
        "request_throughput": len(completed) / duration,
        "request_goodput": good / duration if limits_ms else None,
        "slo_attainment": good / len(replies) if limits_ms else None,
        "slo_misses": {
            name: sum(not meets(reply, {name: limit}) for reply in completed)
            for name, limit in limits_ms.items()
        },
        "output_throughput": written / duration,
        "total_token_throughput": (read + written) / duration,
        "max_output_tokens_per_s": _busiest_second(completed),
        "max_concurrent_requests": _most_in_flight(completed),
    }
    for metric in METRICS:
        values = 1e3 * np.array([sample for reply in completed for sample in _SAMPLES[metric](reply)])
        for name, figure in _distribution(values, percentiles).items():
            result[f"{name}_{metric}_ms"] = figure
    return result


def per_request(replies: Sequence[Reply]) -> dict[str, list[Any]]:
    """What a comparison resamples. `itl_ms` is the longest gap, and a failed request has no latencies."""

    def worst_ms(reply: Reply, metric: str) -> float | None:
        values = [] if reply.failure else _SAMPLES[metric](reply)
        return round(1e3 * max(values), 3) if values else None

    return {
        **{f"{metric}_ms": [worst_ms(reply, metric) for reply in replies] for metric in COMPARED},
        "failure": [reply.failure and reply.failure.reason for reply in replies],
    }


def details(replies: Sequence[Reply]) -> dict[str, list[Any]]:
    """One entry a request, in order of arrival, in seconds."""
    start = min(reply.sent for reply in replies)
    return {
        "start_times": [reply.sent - start for reply in replies],
        "input_lens": [reply.prompt_tokens for reply in replies],
        "output_lens": [reply.output_tokens for reply in replies],
        "ttfts": [reply.ttft if reply.arrivals else None for reply in replies],
        "itls": [reply.gaps for reply in replies],
        "errors": [str(reply.failure or "") for reply in replies],
    }


def percentile_name(percentile: float) -> str:
    return f"p{percentile:g}"


def _distribution(values: Any, percentiles: Sequence[float]) -> dict[str, float | None]:
    names = ["mean", "median", "std", "max", *map(percentile_name, percentiles)]
    if not len(values):
        return dict.fromkeys(names)
    figures = [values.mean(), np.median(values), values.std(), values.max()]
    return dict(zip(names, map(float, [*figures, *np.percentile(values, percentiles)]), strict=True))


def _failures(replies: Sequence[Reply]) -> list[dict[str, Any]]:
    failures = [reply.failure for reply in replies if reply.failure]
    first = {failure.reason: failure.detail for failure in reversed(failures)}
    counts = Counter(failure.reason for failure in failures).most_common()
    return [{"reason": reason, "count": count, "example": first[reason]} for reason, count in counts]


def _busiest_second(replies: Sequence[Reply]) -> float:
    start = min((reply.sent for reply in replies), default=0.0)
    seconds: dict[int, float] = {}
    for reply in replies:
        for second, chunks in Counter(int(time - start) for time in reply.arrivals).items():
            seconds[second] = seconds.get(second, 0.0) + chunks * reply.output_tokens / len(reply.arrivals)
    return max(seconds.values(), default=0.0)


def _most_in_flight(replies: Sequence[Reply]) -> int:
    changes = sorted(change for reply in replies for change in ((reply.sent, 1), (reply.ended, -1)))
    return max(accumulate(step for _, step in changes), default=0)
