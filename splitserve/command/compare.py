"""`splitserve compare`."""

from typing import Annotated

import typer

from splitserve.command.flags import flags_from
from splitserve.tuning.options import CompareOptions

REGRESSED = 4


@flags_from(options=CompareOptions)
def compare(
    options: CompareOptions,
    base: Annotated[str, typer.Argument(metavar="BASE.json", help="An earlier result of bench.")],
    new: Annotated[str, typer.Argument(metavar="NEW.json", help="The result to judge.")],
) -> None:
    """Compare two results of bench, with confidence intervals. Exits with 4 if latency or errors worsen."""
    from splitserve.tuning.comparison import run_comparison
    from splitserve.tuning.report import format_comparison

    result = run_comparison(base, new, options)
    print(format_comparison(result), flush=True)
    if not result["passed"]:
        raise typer.Exit(REGRESSED)
