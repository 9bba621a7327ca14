"""Whether one result of `bench` is worse than another, beyond chance."""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, Field, FiniteFloat, ValidationError

from splitserve.benchmark.bootstrap import Statistic, Values, interval, resampled
from splitserve.benchmark.metrics import percentile_name
from splitserve.benchmark.options import CompareOptions
from splitserve.benchmark.result_file import check_writable, write_json
from splitserve.errors import SetupError
from splitserve.launch.options.flags import from_keywords
from splitserve.traces.records import LineError, json_records, read_text

COMPARISON_VERSION = 1

Source = str | Path | Mapping[str, Any]
Verdict = Literal["worse", "better", "unclear", "within"]

_Latencies = list[Annotated[float, Field(ge=0, lt=1e12)] | None]
_SHORTEST_MS = 0.001
_SETTINGS = ("model_id", "endpoint", "max_concurrency", "random_prefix_len")
_FEWEST_IN_THE_TAIL = 3


class _Requests(BaseModel):
    at_s: list[FiniteFloat] = Field(min_length=1)
    prompt_tokens: list[int]
    output_tokens: list[int]
    ttft_ms: _Latencies
    tpot_ms: _Latencies
    itl_ms: _Latencies
    e2el_ms: _Latencies
    failure: list[str | None]


def compare(base: Source, new: Source, **options: Any) -> dict[str, Any]:
    """Run `splitserve compare` on two files, or two results of `bench`. Its flags are the keywords."""
    return run_comparison(base, new, from_keywords(CompareOptions, options))


def run_comparison(base: Source, new: Source, options: CompareOptions) -> dict[str, Any]:
    if options.output:
        _check_output(Path(options.output), base, new)
    (base_name, base_result), (new_name, new_result) = _load(base, "base"), _load(new, "new")
    before, after = _requests(base_name, base_result), _requests(new_name, new_result)
    if all(before.failure):
        raise SetupError(f"Every request of {base_name} failed, so there is nothing to compare with.")
    paired = all(
        getattr(before, key) == getattr(after, key) for key in ("at_s", "prompt_tokens", "output_tokens")
    )
    figures = dict(_latencies(before, after, paired, options))
    figures["error_percent"] = _errors(before, after, options)
    regressions = [name for name, row in figures.items() if row["judged"] and row["verdict"] == "worse"]
    result = {
        "version": COMPARISON_VERSION,
        "base": base_name,
        "new": new_name,
        **options.model_dump(include={"threshold", "percentile", "confidence"}),
        "paired": paired,
        "passed": not regressions,
        "regressions": regressions,
        "figures": figures,
        "notes": list(_notes(base_result, new_result, paired, figures, options)),
    }
    write_json(result, options.output)
    return result


def _check_output(output: Path, *sources: Source) -> None:
    if any(not isinstance(each, Mapping) and Path(each).resolve() == output.resolve() for each in sources):
        raise SetupError(f"--output {output} would overwrite one of the results.")
    check_writable(output)


def _load(source: Source, role: str) -> tuple[str, Mapping[str, Any]]:
    if isinstance(source, Mapping):
        return str(source.get("label") or role), source
    try:
        results = [result for _, result in json_records(read_text(Path(source)))]
    except LineError as error:
        raise SetupError(f"{source}, {error}") from None
    if len(results) != 1:
        raise SetupError(
            f"{source} holds {len(results)} results. Give a file from `splitserve bench --output`."
        )
    return str(source), results[0]


def _requests(name: str, result: Mapping[str, Any]) -> _Requests:
    if "per_request" not in result:
        raise SetupError(f"{name} has no 'per_request'. Give a file from `splitserve bench --output`.")
    if (version := result.get("version")) != 1:
        raise SetupError(f"{name} is of version {version!r}, and only version 1 can be read, as a number.")
    if isinstance(result.get("trials"), list):
        raise SetupError(f"{name} is a search. Compare its max_request_rate, or two runs at one rate.")
    try:
        requests = _Requests.model_validate(result["per_request"])
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, ("per_request", *problem["loc"])))
        raise SetupError(f"{name} is damaged at {place}: {problem['msg']}.") from None
    if len({len(column) for _, column in requests}) > 1:
        raise SetupError(f"{name} is damaged: the lists of per_request differ in length.")
    return requests


def _latencies(
    before: _Requests, after: _Requests, paired: bool, options: CompareOptions
) -> Iterator[tuple[str, dict[str, Any]]]:
    for metric in options.metrics:
        old, new = (np.array(getattr(run, f"{metric}_ms"), dtype=np.float64) for run in (before, after))
        in_pairs = paired and np.array_equal(np.isnan(old), np.isnan(new))
        old, new = (np.maximum(values[~np.isnan(values)], _SHORTEST_MS) for values in (old, new))
        if not (len(old) and len(new)):
            continue
        for percentile in dict.fromkeys((50.0, options.percentile)):
            statistic: Statistic = partial(np.percentile, q=percentile, axis=-1)
            olds, news = resampled(old, statistic, 0), resampled(new, statistic, 0 if in_pairs else 1)
            row = _row(old, new, statistic, olds, news, options)
            row["change"] = 100 * (row["new"] / row["base"] - 1)
            row["change_interval"] = interval(100 * (news / olds - 1), options.confidence)
            row["verdict"] = _verdict(row["change"], row["change_interval"], options.threshold)
            row["judged"] = percentile == options.percentile
            yield f"{percentile_name(percentile)}_{metric}_ms", row


def _errors(before: _Requests, after: _Requests, options: CompareOptions) -> dict[str, Any]:
    """The change is in points, and the threshold a share of the base's rate. After none, one is worse."""
    old, new = (np.array([100.0 * bool(failure) for failure in run.failure]) for run in (before, after))
    statistic: Statistic = partial(np.mean, axis=-1)
    olds, news = resampled(old, statistic, 0), resampled(new, statistic, 1)
    row = _row(old, new, statistic, olds, news, options)
    change, bounds = row["new"] - row["base"], interval(news - olds, options.confidence)
    verdict = _verdict(change, bounds, row["base"] * options.threshold / 100)
    if change and not row["base"]:
        verdict = "worse"
    return row | {"change": change, "change_interval": bounds, "verdict": verdict, "judged": True}


def _row(
    old: Values, new: Values, statistic: Statistic, olds: Values, news: Values, options: CompareOptions
) -> dict[str, Any]:
    return {
        "base": float(statistic(old)),
        "base_interval": interval(olds, options.confidence),
        "new": float(statistic(new)),
        "new_interval": interval(news, options.confidence),
        "samples": [len(old), len(new)],
    }


def _verdict(change: float, bounds: list[float], allowed: float) -> Verdict:
    if change > allowed:
        return "worse" if bounds[0] > 0 else "unclear"
    return "better" if change < -allowed and bounds[1] < 0 else "within"


def _notes(
    base: Mapping[str, Any],
    new: Mapping[str, Any],
    paired: bool,
    figures: dict[str, dict[str, Any]],
    options: CompareOptions,
) -> Iterator[str]:
    if not paired:
        yield "The runs differ in lengths or arrival times, which may explain a change."
    for key in _SETTINGS:
        if base.get(key) != new.get(key):
            yield f"The runs differ in {key}: {base.get(key)!r} and {new.get(key)!r}."
    name = percentile_name(options.percentile)
    for metric in options.metrics:
        if f"{name}_{metric}_ms" not in figures:
            yield f"{metric} was not compared, as a run has no such figure."
    needed = math.ceil(_FEWEST_IN_THE_TAIL * 100 / (100 - options.percentile))
    if (fewest := min(min(row["samples"]) for row in figures.values())) < needed:
        yield f"{fewest} requests are too few to trust an interval of {name}. Send {needed} or more."
    if any(row["judged"] and row["verdict"] == "unclear" for row in figures.values()):
        yield "An unclear figure is past the threshold, but may be so by chance. More requests would tell."
