"""`plan`, from its options to its result."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tqdm import tqdm

from paged_engine.core.errors import SetupError
from splitserve.tuning.planning.commands import command_of
from splitserve.tuning.planning.options import PlanOptions
from splitserve.tuning.planning.search import Search, Trial, is_wide, judge
from splitserve.tuning.scripting import check_outputs, checked, save
from splitserve.tuning.simulation.deployment import Deployment
from splitserve.tuning.simulation.figures import roofline_figures, run_figures, scenario_figures
from splitserve.tuning.simulation.run import run_trace
from splitserve.tuning.simulation.samples import attainment_by_rate, busiest_stretch
from splitserve.tuning.simulation.scenario import Scenario, load_scenario
from splitserve.tuning.traces.load import at_rate
from splitserve.tuning.traces.trace import Trace

PLAN_VERSION = 1

_MOST_CHECKED = 20_000
"""A longer trace is judged by its busiest stretch alone."""
_SURGE = 1.3
"""Between equal prices, the one that fares better at this many times the rate wins."""
_SAME_ATTAINMENT = 0.02
_NEARLY_IDLE = 0.1

OnTrial = Callable[[Deployment], Callable[[], object]]


def plan(model: str | None = None, **options: Any) -> dict[str, Any]:
    """Run `splitserve plan`, whose flags are the keywords, and return the result that it would save."""
    return run_plan(checked(PlanOptions, options | {"model": model}))


def run_plan(options: PlanOptions) -> dict[str, Any]:
    check_outputs(options.output, options.report, inputs=(options.trace, *options.hardware))
    scenario = load_scenario(options)
    if not scenario.slo:
        raise SetupError("A plan needs a limit: give --slo-ttft-ms, --slo-tpot-ms or --slo-itl-ms.")
    with tqdm(unit=" requests", disable=options.disable_tqdm or None, leave=False) as bar:

        def on_trial(deployment: Deployment) -> Callable[[], object]:
            bar.set_description(f"Trying {deployment}")
            return bar.update

        result = {"format": "splitserve-plan", "version": PLAN_VERSION, **scenario_figures(scenario)}
        result |= _decide(options, scenario, busiest_stretch(scenario.trace), on_trial)
    save(result, options.output, options.report)
    return result


def _decide(options: PlanOptions, scenario: Scenario, stretch: Trace, on_trial: OnTrial) -> dict[str, Any]:
    search = Search(scenario, stretch, options.max_devices, on_trial)
    search.run()
    affordable = {
        t.deployment: t
        for t in search.finalists
        if _with_spares(t.deployment, options).devices <= options.max_devices
    }
    ranked = _ranked(list(affordable.values()), options, scenario, on_trial)
    servable, best = [trial for trial in ranked if not is_wide(trial.deployment)], None
    for trial in servable:
        if best := _confirmed(trial, scenario, on_trial):
            break
        ranked = [other for other in ranked if other is not trial]
    if servable and best is None:
        return _decide(options, scenario, scenario.trace, on_trial)
    others = [_candidate(t, options, scenario) for t in ranked if not best or t.deployment != best.deployment]
    found = {
        "runners_up": others[:8],
        "trials": len(search.trials),
        "searched_requests": len(stretch.requests),
    }
    if best is None:
        return {"recommendation": None, "verdict": _why_not(search, ranked, options), **found}
    recommendation = _candidate(best, options, scenario) | run_figures(best.run)
    on_request = on_trial(best.deployment)
    recommendation["by_rate"] = (
        attainment_by_rate(best.deployment, scenario, on_request) if options.report else []
    )
    recommendation["roofline"] = roofline_figures(best.deployment, best.run)
    return {"recommendation": recommendation, "verdict": _verdict(best, ranked, options), **found}


def _ranked(trials: list[Trial], options: PlanOptions, scenario: Scenario, on_trial: OnTrial) -> list[Trial]:
    """Cheapest first. Of those that cost the same and fare about the same, the one that does not split."""

    def price(trial: Trial) -> float:
        return round(_with_spares(trial.deployment, options).price_per_hour, 6)

    trials = sorted(trials, key=lambda trial: (price(trial), trial.deployment.splits))
    servable = [trial for trial in trials if not is_wide(trial.deployment)]
    tied = [trial for trial in servable if price(trial) == price(servable[0])]
    if len(tied) > 1 and math.isfinite((trace := tied[0].run.trace).rate):
        surge = at_rate(trace, _SURGE * trace.rate)
        fared = [
            run_trace(t.deployment, scenario, surge, on_request=on_trial(t.deployment)).attainment
            for t in tied
        ]
        winner = next(
            t for t, share in zip(tied, fared, strict=True) if share >= max(fared) - _SAME_ATTAINMENT
        )
        trials.sort(key=lambda trial: (price(trial), trial is not winner))
    return trials


def _confirmed(trial: Trial, scenario: Scenario, on_trial: OnTrial) -> Trial | None:
    """The whole trace may hold what its busiest stretch does not, such as longer prompts."""
    if trial.run.trace is scenario.trace or len(scenario.trace.requests) > _MOST_CHECKED:
        return trial
    whole = judge(trial.deployment, scenario, scenario.trace, on_trial(trial.deployment))
    return whole if whole.passed else None


def _spares(deployment: Deployment, options: PlanOptions) -> int:
    return int(not deployment.shares_a_host) if options.spare_nodes is None else options.spare_nodes


def _with_spares(deployment: Deployment, options: PlanOptions) -> Deployment:
    """They join the role with fewest nodes, which would miss one most."""
    if not (spares := _spares(deployment, options)):
        return deployment
    if deployment.shares_a_host:  # a spare is another host, and each then runs one node
        return Deployment((deployment.groups[0]._replace(role="mixed", nodes=1 + spares),), "adaptive")
    fewest = min(deployment.groups, key=lambda group: group.nodes)
    return replace(
        deployment,
        groups=tuple(g._replace(nodes=g.nodes + spares) if g is fewest else g for g in deployment.groups),
    )


def _candidate(trial: Trial, options: PlanOptions, scenario: Scenario) -> dict[str, Any]:
    bought, requests, figures = (
        _with_spares(trial.deployment, options),
        scenario.trace.requests,
        run_figures(trial.run),
    )
    # Steady traffic does not pay for the time in which the last answers drain.
    seconds = len(requests) / scenario.trace.rate or trial.run.duration_s
    price = bought.price_per_hour * seconds / 3600
    output = sum(request.output_tokens for request in requests)
    return bought.describe() | {
        "command": None if is_wide(bought) else command_of(bought, scenario),
        "spare_nodes": _spares(trial.deployment, options),
        "spare_devices": bought.devices - trial.deployment.devices,
        "simulated_as": str(trial.deployment),
        "cost_per_1k_tokens": 1000 * price / (output + sum(request.prompt_tokens for request in requests)),
        "cost_per_1k_output_tokens": 1000 * price / output,
        **{name: figures[name] for name in ("attainment", "p95_ttft_ms", "p95_tpot_ms")},
    }


def _verdict(best: Trial, ranked: list[Trial], options: PlanOptions) -> str:
    """Its prices include the spares, as all that are printed do."""
    mine = _with_spares(best.deployment, options)
    rivals = [
        _with_spares(t.deployment, options)
        for t in ranked
        if t.deployment.splits != mine.splits and not is_wide(t.deployment)
    ]
    extra = round(rivals[0].price_per_hour / mine.price_per_hour - 1, 6) if rivals else None
    if not mine.splits:
        if extra is None:
            return "Do not split: no split of a similar price meets the SLO."
        return "Do not split: " + (
            f"it would cost {extra:.0%} more." if extra > 0 else "it would be no cheaper."
        )
    if extra is None:
        return "Split: mixed nodes of a similar price do not meet the SLO."
    return "Split: " + (
        f"mixed nodes would cost {extra:.0%} more."
        if extra > 0
        else "mixed nodes cost the same, but fare worse."
    )


def _why_not(search: Search, ranked: list[Trial], options: PlanOptions) -> str:
    if wide := next((trial for trial in ranked if is_wide(trial.deployment)), None):
        unserved = f" It would be met by {wide.deployment}, but a node cannot yet use more than one GPU."
    else:
        unserved = ""
    kinds = {kind: need for kind, need in search.needs.items() if kind.cards == 1}
    for reasons in zip(*((need.cannot_prefill, need.cannot_decode) for need in kinds.values()), strict=True):
        if all(reasons):
            where = "; ".join(f"on {kind}, {reason}" for kind, reason in zip(kinds, reasons, strict=True))
            return f"No number of nodes meets the SLO: {where}.{unserved}"
    tried = [trial for trial in search.trials.values() if not is_wide(trial.deployment)]
    if not tried:
        return f"Only a split could meet the SLO, and not in --max-devices {options.max_devices}.{unserved}"
    if any(trial.passed for trial in tried):
        return f"The spare nodes do not fit within --max-devices {options.max_devices}.{unserved}"
    largest = max(tried, key=lambda trial: trial.deployment.devices)
    causes = {"ttft": "first tokens were late", "memory": "KV memory ran out", "queue": "the queue filled"}
    cause = causes.get(
        max(largest.run.harm, key=largest.run.harm.__getitem__, default=""), "tokens came too slowly"
    )
    least = min(need.prefill_nodes + need.decode_nodes for need in kinds.values() if need.prefill_nodes)
    if least < _NEARLY_IDLE * largest.deployment.devices:
        advice = "Those nodes are mostly idle, so the limit is too close to what one request takes alone."
    else:
        advice = f"The arithmetic alone keeps {least:.1f} nodes busy."
    return (
        f"Nothing within --max-devices {options.max_devices} meets the SLO: with {largest.deployment}, "
        f"{cause}. {advice}{unserved}"
    )
