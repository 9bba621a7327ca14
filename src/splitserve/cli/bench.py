"""`splitserve bench`, which reads the command lines of `vllm bench serve`, and `compare`."""

import sys
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from splitserve.benchmark.options import LIMITS, METRICS, BenchOptions, CompareOptions

REQUESTS_FAILED = 3
"""The exit code of a run in which any request failed. Under an SLO, a 429 is a miss instead."""
SLO_MISSED = REGRESSED = 4

_LISTS = ("--goodput", "--header", "--metadata")
_ALIASES = {"--input-len": "--random-input-len", "--output-len": "--random-output-len"}


class BenchCommand(TyperCommand):
    """Accepts a leading `serve` or `compare`, and several values after a flag, which Typer cannot declare."""

    def make_context(self, info_name: str | None, args: list[str], parent: Any = None, **extra: Any) -> Any:
        if args[:1] == ["compare"] and parent is not None:
            command = parent.command.get_command(parent, "compare")
            return command.make_context(f"{info_name} compare", args[1:], parent, **extra)
        return super().make_context(info_name, args, parent, **extra)

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        rewritten: list[str] = []
        open_list = None
        for word in args[1:] if args[:1] == ["serve"] else args:
            if word.startswith("-"):
                flag, equals, value = word.partition("=")
                spelling = flag.replace("_", "-")
                open_list = spelling if spelling in _LISTS else None
                rewritten.append(_ALIASES.get(spelling, spelling) + equals + value)
            elif open_list and rewritten[-1] != open_list:
                rewritten += [open_list, word]
            else:
                rewritten.append(word)
        return super().parse_args(ctx, rewritten)


def _pairs(help_text: str, metavar: str = "KEY=VALUE ...") -> Any:
    return typer.Option(metavar=metavar, help=help_text)


def bench(
    options: BenchOptions,
    goodput: Annotated[
        list[str] | None,
        _pairs(f"Limits on each request: {', '.join(LIMITS)}. itl is its longest gap.", "NAME:MS ..."),
    ] = None,
    percentile_metrics: Annotated[
        list[str] | None,
        typer.Option(metavar="A,B", help=f"The latencies to print, of {', '.join(METRICS)}."),
    ] = None,
    metric_percentiles: Annotated[
        list[str] | None, typer.Option(metavar="P,Q", help="The percentiles to report. Default: 99.")
    ] = None,
    header: Annotated[list[str] | None, _pairs("Headers for every request.")] = None,
    metadata: Annotated[list[str] | None, _pairs("Notes to keep in the result.")] = None,
    extra_body: Annotated[
        str | None, typer.Option(metavar="JSON", help="An object to merge into every request.")
    ] = None,
    # These choose how vLLM loads a tokenizer. Here it is always tokenizer.json, which runs no code.
    trust_remote_code: Annotated[bool, typer.Option("--trust-remote-code", hidden=True)] = False,
    tokenizer_mode: Annotated[str | None, typer.Option(hidden=True)] = None,
) -> None:
    """Measure any OpenAI-compatible server. Exits with 3 if a request fails, and 4 if the SLO is missed."""
    from splitserve.benchmark.report import format_result
    from splitserve.benchmark.result_file import save
    from splitserve.benchmark.run import run_benchmark

    result = run_benchmark(options)
    print(format_result(result, options), flush=True)
    for path in save(result, options):
        print(f"Saved {path}", file=sys.stderr)
    runs = result["trials"] if options.find_max_rate else [result]
    if any(run["failed"] > (run["rejected"] if result["slo"] else 0) for run in runs):
        raise typer.Exit(REQUESTS_FAILED)
    if result["slo_met"] is False:
        raise typer.Exit(SLO_MISSED)


def compare(
    options: CompareOptions,
    base: Annotated[str, typer.Argument(metavar="BASE.json", help="An earlier result of bench.")],
    new: Annotated[str, typer.Argument(metavar="NEW.json", help="The result to judge.")],
) -> None:
    """Compare two results of bench, with confidence intervals. Exits with 4 if latency or errors worsen."""
    from splitserve.benchmark.comparison import run_comparison
    from splitserve.benchmark.report import format_comparison

    result = run_comparison(base, new, options)
    print(format_comparison(result), flush=True)
    if not result["passed"]:
        raise typer.Exit(REGRESSED)
