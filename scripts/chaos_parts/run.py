"""One run: the reference answers, then a wave of requests for each fault."""

import asyncio
import contextlib
import random
from argparse import Namespace
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp
from tqdm import tqdm

from chaos_parts.faults import Fault, draw_faults, inflict
from chaos_parts.fleet import Fleet
from chaos_parts.workload import Body, ask, draw_requests
from splitserve import SetupError
from tests.support.cluster.chaos_checker import Answer, Lost, Report, View, is_clean

_HUNG_AFTER_S = 300.0
_CLEAN_WITHIN_S = 30.0

Wave = list[asyncio.Task[None]]


async def run(settings: Namespace, logs: Path) -> Report:
    """`settings` are the script's flags."""
    roles = ["prefill"] * settings.prefill_nodes + ["decode"] * settings.decode_nodes
    roles += ["mixed"] * settings.mixed_nodes
    draw = random.Random(settings.seed)
    requests = draw_requests(settings.requests, settings.max_tokens, draw)
    faults = draw_faults(settings.faults, roles, draw)
    flags = [f"--transport={settings.transport}", f"--node-timeout-s={settings.node_timeout_s}"]
    flags += [f"--num-gpu-blocks-override={settings.blocks}", "--device=cpu", "--threads=1"]
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(_HUNG_AFTER_S)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
        with contextlib.closing(Fleet(session, logs, settings.model, flags)) as fleet:
            references = await _answer_alone(fleet, requests)
            for index, role in enumerate(roles):
                fleet.add_node(f"{role}-{index}", role)
            with tqdm(total=len(requests), desc="under faults", unit="request", disable=None) as bar:
                injector = _FaultInjector(fleet, settings.node_timeout_s, requests, references, bar)
                return await injector.run(faults)


async def _answer_alone(fleet: Fleet, requests: list[Body]) -> list[Answer]:
    fleet.add_node("reference", "mixed", "--no-enable-prefix-caching")
    await fleet.wait_for(fleet.is_whole, "the reference node")
    answers = []
    for body in tqdm(requests, desc="references", unit="request", disable=None):
        answer = await ask(fleet.session, fleet.url, body)
        if isinstance(answer, Lost):
            raise SetupError(f"The reference node gave no answer: {answer.reason}")
        answers.append(answer)
    fleet.nodes.pop("reference").close()
    await fleet.wait_for(lambda view: not view["nodes"], "the reference node to go")
    return answers


@dataclass
class _FaultInjector:
    """A request meets two faults at most: the coordinator gives up on one under which three nodes die."""

    fleet: Fleet
    node_timeout_s: float
    requests: list[Body]
    references: list[Answer]
    bar: tqdm
    waves: list[Wave] = field(default_factory=list)
    report: Report = field(default_factory=Report)

    async def run(self, faults: list[Fault]) -> Report:
        fleet, count, waves = self.fleet, len(self.requests), max(len(faults), 1)
        for number, fault in enumerate(faults or [None]):
            if number == 0 or (fault and fault.on_a_whole_cluster):
                await self._audit_when_idle()
            await fleet.wait_for(self._has_a_node_to_spare, "two healthy nodes")
            indices = range(number * count // waves, (number + 1) * count // waves)
            wave = [asyncio.create_task(self._request(index)) for index in indices]
            self.waves.append(wave)
            if fault:
                await self._inject(fault, wave)
        view = await self._audit_when_idle()
        self.report.counters = {name: view[name] for name in ("failovers", "moved", "failed_transfers")}
        self.report.problems += fleet.wrong_exits
        return self.report

    async def _request(self, index: int) -> None:
        answer = await ask(self.fleet.session, self.fleet.url, self.requests[index])
        self.report.judge(index, answer, self.references[index])
        self.bar.update()

    async def _inject(self, fault: Fault, wave: Wave) -> None:
        fleet, report = self.fleet, self.report

        def targets(view: View) -> list[View]:
            ended, nodes = sum(task.done() for task in wave) / len(wave), fleet.healthy(view)
            busy = [node for node in nodes if node["running"] or node["waiting"]]
            wanted = [node for node in busy if node["role"] == fault.role]
            if len(nodes) < 2 or ended < fault.after:
                return []
            return wanted or (busy if ended >= 0.5 else []) or (nodes if ended == 1 else [])

        node = max(targets(await fleet.wait_for(targets, "a node to hit")), key=lambda node: node["running"])
        victim = fleet.nodes[node["id"]]
        wave.append(asyncio.create_task(inflict(fault, victim, fleet, self.node_timeout_s)))
        await asyncio.sleep(0)
        report.faults[fault.kind] += 1
        if node["running"] or node["waiting"]:
            report.hits[node["role"]] += 1
        self.bar.set_postfix(faults=report.faults.total(), lost=report.lost, changed=report.changed)

    def _has_a_node_to_spare(self, view: View) -> bool:
        return _have_ended(self.waves[:-1]) and len(self.fleet.healthy(view)) >= 2

    async def _audit_when_idle(self) -> View:
        """Audit now, since the next kill would take a node's leak away with it."""
        fleet = self.fleet
        await fleet.wait_for(lambda view: _have_ended(self.waves) and fleet.is_whole(view), "a whole cluster")
        await asyncio.gather(*(task for wave in self.waves for task in wave))
        view = await fleet.watch(lambda view: fleet.is_whole(view) and is_clean(view), _CLEAN_WITHIN_S)
        self.report.audit(view)
        return view


def _have_ended(waves: list[Wave]) -> bool:
    return all(task.done() for wave in waves for task in wave)
