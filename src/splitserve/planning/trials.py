"""One simulation of a deployment, and the walk from it to the smallest of its shape that passes."""

import math
from collections.abc import Callable
from typing import NamedTuple

from splitserve.simulation.deployment import Deployment
from splitserve.simulation.miniature import effort, miniature
from splitserve.simulation.run import Run, run_trace
from splitserve.simulation.scenario import Scenario

_NODES_FOR_EACH_E = 0.2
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
    def excess(self) -> float:
        """Above 0 if it has too few nodes, and roughly in proportion to how many."""
        return math.log(max(self.misses, _FEWEST_MISSES))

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
        fails, failed, best, trial = len(start.groups) - 1, None, None, self.of(start)
        boldness = 1 if self._in_miniature else 0.5  # a check begins near its answer
        while True:
            nodes = trial.deployment.nodes
            fails, failed, best = (fails, failed, trial) if trial.passed else (nodes, trial, best)
            if best:
                passes = best.deployment.nodes
                if passes - fails <= max(precision * passes, 1) or self.effort > most_effort:
                    return best
            if best and failed:
                nodes = _between(failed, best)
            else:
                share = max(_NODES_FOR_EACH_E * abs(trial.excess), precision, 0.5 / nodes)
                step, boldness = max(round(boldness * share * nodes), 1), 2 * boldness
                nodes = max(nodes - step, nodes // 2, fails + 1) if trial.passed else nodes + step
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


def _between(failed: Trial, passed: Trial) -> int:
    """Where the misses should cross the limit, but never so near an end that little is learnt."""
    fails, passes = failed.deployment.nodes, passed.deployment.nodes
    share = min(max(failed.excess / max(failed.excess - passed.excess, 1e-9), 0.25), 0.75)
    return min(fails + math.ceil(share * (passes - fails)), passes - 1)


def _resized(trial: Trial, nodes: int) -> Deployment:
    """In proportion, with the odd node for the phase that was short."""
    adaptive = trial.deployment.placement == "adaptive"
    return trial.deployment.scaled_to(
        nodes, round if adaptive else (math.ceil, math.floor)[trial.short_phase]
    )
