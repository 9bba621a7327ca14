"""Simulates few deployments of each family, from the least that arithmetic allows, to find its smallest."""

import contextlib
import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from paged_engine.core.errors import SetupError
from splitserve.tuning.hardware.device import Device
from splitserve.tuning.planning.bounds import Needs, NodeKind, needs
from splitserve.tuning.simulation.deployment import Deployment, Group
from splitserve.tuning.simulation.run import Run, run_trace
from splitserve.tuning.simulation.scenario import Scenario
from splitserve.tuning.traces.trace import Trace

_WORTH_KNOWING = 1.3
"""A family is searched only up to this many times the best price so far."""
_FIRST_GUESS = 1.15
"""Times the least that arithmetic allows."""


class Trial(NamedTuple):
    deployment: Deployment
    run: Run
    passed: bool


class Search:
    def __init__(
        self,
        scenario: Scenario,
        trace: Trace,
        max_devices: int,
        on_trial: Callable[[Deployment], Callable[[], object]],
    ) -> None:
        """`on_trial` is told of each trial, and gives what to call for each of its requests."""
        self._scenario = scenario
        self._trace = trace
        self._max_devices = max_devices
        self._on_trial = on_trial
        self.trials: dict[Deployment, Trial] = {}
        self.finalists: list[Trial] = []
        """The smallest that passed in each family."""
        self.needs = {kind: needs(kind, scenario, trace) for kind in _node_kinds(scenario.devices)}

    def run(self) -> None:
        by_price = sorted(self.needs, key=lambda kind: self._least_price(kind, kind))
        # One card a node first: that is what can be served, so its price is the one to beat.
        for wide in (False, True):
            kinds = [kind for kind in by_price if (kind.cards > 1) == wide]
            if self.finalists:
                for kind in kinds:
                    self._try_to_undercut(kind)
                return
            for kind in kinds:
                self._search_kind(kind)
            pairs = itertools.product(kinds, by_price) if wide else itertools.product(kinds, kinds)
            for reader, writer in sorted(pairs, key=lambda pair: self._least_price(*pair)):
                self._search_split(reader, writer)
            self._try_other_steps(wide=wide)

    def trial(self, deployment: Deployment) -> Trial:
        if deployment not in self.trials:
            self.trials[deployment] = judge(
                deployment, self._scenario, self._trace, self._on_trial(deployment)
            )
        return self.trials[deployment]

    def _search_kind(self, kind: NodeKind) -> None:
        need = self.needs[kind]
        if need.cannot_prefill or need.cannot_decode:
            return
        least = need.prefill_nodes + need.decode_nodes
        found = self._smallest(lambda count: _mixed(kind, count), 1, math.ceil(_FIRST_GUESS * least))
        guess = found.deployment.count("mixed") if found else math.ceil(_FIRST_GUESS * least)
        self._smallest(lambda count: _adaptive(kind, count, need), 2, guess)
        for deployment in _layouts_of_one_host(kind.device):
            with contextlib.suppress(SetupError):  # half of the host's KV may not hold the longest request
                if self.trial(deployment).passed:
                    self.finalists.append(self.trials[deployment])

    def _try_to_undercut(self, kind: NodeKind) -> None:
        """One trial of mixed nodes, the most that would cost less than the best so far."""
        need = self.needs[kind]
        count = math.ceil(self._best_price() / kind.price_per_hour - 1e-9) - 1
        if (
            need.cannot_prefill
            or need.cannot_decode
            or count < max(need.prefill_nodes + need.decode_nodes, 1)
        ):
            return
        if self._worth_trying(deployment := _mixed(kind, count)) and self.trial(deployment).passed:
            self.finalists.append(self.trials[deployment])

    def _smallest(self, build: Callable[[int], Deployment], fewest: int, guess: int) -> Trial | None:
        """Doubling steps lead from the guess to a count that fails and one that passes; then it bisects."""
        most = fewest - 1
        while self._worth_trying(build(most + 1)):
            most += 1
        fails, passes, count, stride = fewest - 1, most + 1, guess, max(guess // 16, 1)
        while passes - fails > 1:
            count = count if fails < count < passes else (fails + passes) // 2
            if self.trial(build(count)).passed:
                passes, count = count, max(count - stride, fewest)
            else:
                fails, count = count, min(count + stride, most)
            stride *= 2
        if passes > most:
            return None
        self.finalists.append(self.trial(build(passes)))
        return self.finalists[-1]

    def _search_split(self, reader: NodeKind, writer: NodeKind) -> None:
        """Grow the phase that does the harm until it passes, and then shrink each while it still does."""
        if self.needs[reader].cannot_prefill or self.needs[writer].cannot_decode:
            return
        least = self.needs[reader].prefill_nodes, self.needs[writer].decode_nodes
        counts, growth = [max(math.ceil(_FIRST_GUESS * nodes), 1) for nodes in least], [0.08, 0.08]
        while self._worth_trying(_split(reader, writer, counts)):
            trial = self.trial(_split(reader, writer, counts))
            if trial.passed:
                break
            harm = trial.run.harm
            phase = int(harm["tpot"] + harm["itl"] + harm["memory"] > harm["ttft"] + harm["queue"])
            counts[phase] += math.ceil(growth[phase] * counts[phase])
            growth[phase] *= 1.5
        else:
            return
        for phase in (0, 1):
            for stride in sorted({max(counts[phase] // 10, 1), 1}, reverse=True):
                while counts[phase] > stride and self._could_win(trial):
                    fewer = [count - stride * (index == phase) for index, count in enumerate(counts)]
                    if not (smaller := self.trial(_split(reader, writer, fewer))).passed:
                        break
                    trial, counts = smaller, fewer
        self.finalists.append(trial)

    def _try_other_steps(self, *, wide: bool) -> None:
        """Another step budget may let the cheapest do with a node fewer."""
        finalists = [trial.deployment for trial in self.finalists if is_wide(trial.deployment) == wide]
        best = min(finalists, key=lambda deployment: deployment.price_per_hour, default=None)
        if (
            best is None
            or best.shares_a_host
            or (largest := max(best.groups, key=lambda g: g.nodes)).nodes == 1
        ):
            return
        groups = tuple(g._replace(nodes=g.nodes - 1) if g is largest else g for g in best.groups)
        for factor in (0.25, 2):
            trial = self.trial(
                replace(best, groups=groups, max_num_batched_tokens=int(factor * largest.device.step_tokens))
            )
            if trial.passed:
                self.finalists.append(trial)
                return

    def _best_price(self) -> float:
        return min((trial.deployment.price_per_hour for trial in self.finalists), default=math.inf)

    def _could_win(self, trial: Trial) -> bool:
        return trial.deployment.price_per_hour <= _WORTH_KNOWING * self._best_price()

    def _worth_trying(self, deployment: Deployment) -> bool:
        best, one_more = self._best_price(), max(g.device.price_per_hour for g in deployment.groups)
        limit = best - 1e-9 if is_wide(deployment) else max(_WORTH_KNOWING * best, best + one_more)
        return deployment.devices <= self._max_devices and deployment.price_per_hour <= limit

    def _least_price(self, reader: NodeKind, writer: NodeKind) -> float:
        reading = self.needs[reader].prefill_nodes * reader.price_per_hour
        return reading + self.needs[writer].decode_nodes * writer.price_per_hour


def judge(
    deployment: Deployment, scenario: Scenario, trace: Trace, on_request: Callable[[], object]
) -> Trial:
    allowed = (1 - scenario.options.slo_percentile / 100) * len(trace.requests) + 1e-9
    run = run_trace(deployment, scenario, trace, most_misses=allowed, on_request=on_request)
    return Trial(deployment, run, (1 - run.attainment) * len(trace.requests) <= allowed)


def is_wide(deployment: Deployment) -> bool:
    return any(group.tensor_parallel_size > 1 for group in deployment.groups)


def _node_kinds(devices: list[Device]) -> list[NodeKind]:
    return [
        NodeKind(device, cards)
        for device in devices
        for cards in ((1, 2, 4, 8) if device.estimated else (1,))
        if cards <= device.per_host and device.shape.config.num_attention_heads % cards == 0
    ]


def _mixed(kind: NodeKind, count: int) -> Deployment:
    return Deployment(
        (Group("mixed", count, *kind),), "adaptive", shares_a_host=count == 1 and bool(kind.device.cores)
    )


def _adaptive(kind: NodeKind, count: int, need: Needs) -> Deployment:
    readers = min(
        max(round(count * need.prefill_nodes / (need.prefill_nodes + need.decode_nodes)), 1), count - 1
    )
    return replace(_split(kind, kind, [readers, count - readers]), placement="adaptive")


def _split(reader: NodeKind, writer: NodeKind, counts: list[int]) -> Deployment:
    return Deployment((Group("prefill", counts[0], *reader), Group("decode", counts[1], *writer)), "split")


def _layouts_of_one_host(device: Device) -> list[Deployment]:
    """The ways to divide a CPU host whose thread counts the profile has measured."""
    if device.cores < 2 or device.cost("mixed", 1) is device.cost("mixed", device.cores):
        return []
    halves = Group("prefill", 1, device), Group("decode", 1, device)
    return [
        Deployment(halves, "split", shares_a_host=True),
        Deployment(halves, "adaptive", shares_a_host=True),
        Deployment((Group("mixed", 2, device),), "split", shares_a_host=True),
    ]
