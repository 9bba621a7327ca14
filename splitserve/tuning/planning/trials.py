"""One simulation of a deployment, and the walk from it to the smallest of its shape that passes."""

import math
from collections.abc import Callable
from typing import NamedTuple

from splitserve.tuning.simulation.deployment import Deployment
from splitserve.tuning.simulation.miniature import effort, miniature
from splitserve.tuning.simulation.run import Run, run_trace
from splitserve.tuning.simulation.scenario import Scenario

_NODES_FOR_EACH_E = 0.06
"""About this share more nodes divides the misses by e."""
_FEWEST_MISSES = 0.1
"""Of those allowed. Fewer say nothing of how much is to spare."""

OnTrial = Callable[[str, int], Callable[[], object]]
"""Is told what is tried and on how many requests, and gives what to call for each."""


class Trial(NamedTuple):
    deployment: Deployment
    run: Run
    """Of the deployment, or of its miniature."""
    passed: bool
    misses: float
    """Among the requests that were sent, over the share that the SLO allows."""

    @property
    def short_phase(self) -> int:
        """0 for prefill and 1 for decode. A full decode node also makes first tokens late."""
        harm = self.run.harm
        return int(4 * (harm["tpot"] + harm["itl"] + harm["memory"]) > harm["ttft"] + harm["queue"])


class Trials:
    def __init__(self, scenario: Scenario, on_trial: OnTrial, *, in_miniature: bool) -> None:
        self._scenario = scenario
        self._on_trial = on_trial
        self._in_miniature = in_miniature
        self.done: dict[Deployment, Trial] = {}
        self.effort = 0.0

    def of(self, deployment: Deployment) -> Trial:
        if deployment not in self.done:
            self.done[deployment] = self._judge(deployment)
        return self.done[deployment]

    def smallest(
        self,
        start: Deployment,
        allowed: Callable[[Deployment], bool],
        precision: float,
        most_effort: float = math.inf,
    ) -> Trial | None:
        """To within that share of its nodes. Past `most_effort` it settles for any that has passed."""
        fails, best, share, trial = len(start.groups) - 1, None, 0.0, self.of(start)
        while True:
            nodes, bracketed = trial.deployment.nodes, bool(best) != trial.passed
            fails, best = (fails, trial) if trial.passed else (nodes, best)
            estimate = _NODES_FOR_EACH_E * abs(math.log(max(trial.misses, _FEWEST_MISSES)))
            share = estimate if bracketed else max(estimate, 2 * share)
            step = max(round(share * nodes), int(precision * nodes), 1)
            share, nodes = step / nodes, nodes - step if trial.passed else nodes + step
            if best:
                passes = best.deployment.nodes
                if passes - fails <= max(precision * passes, 1) or self.effort > most_effort:
                    return best
                nodes = nodes if fails < nodes < passes else (fails + passes) // 2
            while nodes > fails and not allowed(_resized(trial, nodes)):
                nodes -= 1
            if nodes == fails:
                return best
            trial = self.of(_resized(trial, nodes))

    def _judge(self, deployment: Deployment) -> Trial:
        whole = deployment, self._scenario
        tried, scenario = miniature(*whole) if self._in_miniature else whole
        count, share = len(scenario.trace.requests), 1 - scenario.options.slo_percentile / 100
        on_request = self._on_trial(f"{'Trying' if self._in_miniature else 'Checking'} {deployment}", count)
        allowed = share * count + 1e-9
        run = run_trace(tried, scenario, scenario.trace, most_misses=allowed, on_request=on_request)
        sent = len(run.outcomes)
        self.effort += effort(scenario.trace) * sent / count
        missed = (1 - run.attainment) * count
        seen = missed if sent == count else allowed + 1  # the others had not ended when it was given up
        return Trial(deployment, run, missed <= allowed, seen / max(sent, 1) / share)


def _resized(trial: Trial, nodes: int) -> Deployment:
    """In proportion, with the odd node for the phase that was short."""
    deployment = trial.deployment
    if len(deployment.groups) == 1:
        return deployment.with_counts([nodes])
    exact = nodes * deployment.groups[0].nodes / deployment.nodes
    rounded = round if deployment.placement == "adaptive" else (math.ceil, math.floor)[trial.short_phase]
    readers = min(max(rounded(exact), 1), nodes - 1)
    return deployment.with_counts([readers, nodes - readers])
