"""`splitserve profile`, `simulate` and `plan`."""

import json
from typing import Annotated

import typer

from splitserve.client.options import ClientOptions
from splitserve.hardware.options import ProfileOptions
from splitserve.options import EngineOptions
from splitserve.planning.options import PlanOptions
from splitserve.simulation.options import SimulateOptions

SLO_NOT_MET = 4

Model = Annotated[
    str | None, typer.Argument(help="A Hugging Face id or a folder. Default: that of a profile, or of serve.")
]


def profile(
    options: ProfileOptions, engine: EngineOptions, client: ClientOptions, model: Model = None
) -> None:
    """Measure how long this hardware takes for a step, as a file for simulate and plan."""
    from splitserve.hardware.profile import measure_profile

    result = measure_profile(options, engine, client.credentials)
    print(f"Saved {options.output}" if options.output else json.dumps(result, indent=2))


def simulate(options: SimulateOptions, model: Model = None) -> None:
    """Replay a trace on virtual nodes, through the code that serves. Exits with 4 if it misses the SLO."""
    from splitserve.simulation.simulate import run_simulation
    from splitserve.simulation.text import format_simulation

    result = run_simulation(options)
    print(format_simulation(result))
    if result["slo_met"] is False:
        raise typer.Exit(SLO_NOT_MET)


def plan(options: PlanOptions, model: Model = None) -> None:
    """Find the cheapest deployment that meets an SLO on a trace. Exits with 4 if there is none."""
    from splitserve.planning.plan import run_plan
    from splitserve.planning.text import format_plan

    result = run_plan(options)
    print(format_plan(result))
    if result["recommendation"] is None:
        raise typer.Exit(SLO_NOT_MET)
