"""The report of a simulation or a plan. It loads nothing and runs nothing."""

from importlib.resources import files
from typing import Any

from jinja2 import Environment, StrictUndefined

from splitserve.simulation.text import (
    LATENCIES,
    cpu_load,
    judgement,
    limits_ms,
    provenance,
    runner_up,
    with_spares,
)


def render_report(result: dict[str, Any]) -> str:
    from splitserve.simulation.report import charts  # matplotlib takes a second to import

    is_plan = "recommendation" in result
    figures, limits = result["recommendation"] if is_plan else result, limits_ms(result["slo"])
    drawn = {}
    if figures:
        curves = {name: curve for name, curve in figures["percentiles_ms"].items() if curve}
        by_rate = figures["by_rate"]
        drawn = {
            "attainment": by_rate and charts.attainment_chart(by_rate, result["slo"]["percentile"]),
            "distributions": [charts.distribution_chart(LATENCIES[n], curves[n], limits[n]) for n in curves],
            "stages": charts.stages_chart(figures["mean_stage_ms"]),
            "roofline": charts.roofline_chart(figures["roofline"]),
        }
    template = files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    page = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True).from_string(template)
    names = {"latencies": LATENCIES, "limits": limits, "provenance": provenance(result).splitlines()}
    page.globals.update(with_spares=with_spares, runner_up=runner_up, judgement=judgement, cpu_load=cpu_load)
    return page.render(result=result, is_plan=is_plan, figures=figures, charts=drawn, **names)
