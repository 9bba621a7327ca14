"""`splitserve compare`."""

from typing import Annotated

import typer

from splitserve.benchmark.options import CompareOptions
from splitserve.cli.flags import flags_from

REGRESSED = 4


@flags_from(options=CompareOptions)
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
