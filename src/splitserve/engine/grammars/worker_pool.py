"""Which worker process computes each guided sequence's masks, and the exchange with those workers.

A request of several sequences has a worker of its own. Others share one if they have the same grammar and
cache scope, until it goes over its budget: then each gets its own, so that only the one at fault ends.
"""

import itertools
import logging
import math
import select
from collections.abc import Hashable
from dataclasses import dataclass, field
from pathlib import Path

from splitserve.core.grammar_budget import GrammarBudget
from splitserve.core.sampling_params import SamplingParams
from splitserve.core.sequence import NO_WORKER, OVER_BUDGET, Sequence, Token
from splitserve.engine.grammars.worker_link import ForkServer, WorkerLink

log = logging.getLogger(__name__)

_PATIENCE_S = 0.002
_PATIENCE_A_MASK_S = 0.0002
"""For each, if that is more. Ordinary masks take less."""
_RELAXING = 1.05
"""By this much with each batch, so that a slow worker is tried beside the forward pass again."""
_SHARERS = 16
"""Requests to a worker. More would save little, and masks would not spread over the cores."""
_IDLE_WORKERS = 16
"""They keep their compiled grammars."""


@dataclass(slots=True, eq=False)
class _Worker:
    key: Hashable
    params: SamplingParams
    link: WorkerLink | None
    """None once it has failed."""
    unsent: tuple[str | None, tuple[int, ...] | None]
    """The grammar and the stop ids, unless the worker has them."""
    failure: Token = NO_WORKER
    replaced: bool = False
    sequences: dict["MaskState", Sequence] = field(default_factory=dict)
    wanted: dict["MaskState", Sequence] = field(default_factory=dict)
    asked: list["MaskState"] = field(default_factory=list)
    ended: list[int] = field(default_factory=list)
    was_late: bool = False
    slow: bool = False
    slow_above: float = math.inf
    """A batch's time, over what a step would wait for it."""
    worth_keeping: bool = True


@dataclass(slots=True, eq=False)
class MaskState:
    """Of one sequence. Each of its positions is a count of the sequence's tokens."""

    worker: _Worker
    number: int
    sent: int
    asked_at: int = 0
    answered_at: int = 0
    late_at: int = 0
    mask: bytes | None = None


class WorkerPool:
    def __init__(self, tokenizer_file: Path, vocabulary: int, budget: GrammarBudget) -> None:
        definition = tokenizer_file.read_bytes() if tokenizer_file.is_file() else b""
        self._server = ForkServer(definition, vocabulary, budget)
        self._numbers = itertools.count()
        self.states: dict[Sequence, MaskState] = {}
        self._workers: dict[Hashable, _Worker] = {}
        self._idle: list[tuple[SamplingParams, WorkerLink]] = []
        self._wanting: set[_Worker] = set()
        self._asking: dict[int, _Worker] = {}  # by descriptor
        self._poller = select.poll()

    @property
    def busy(self) -> bool:
        return bool(self._wanting or self._asking)

    def warm_up(self) -> None:
        """Or the first guided request waits for the vocabulary to be read."""
        self._server.warm_up()

    def forget(self, sequence: Sequence) -> None:
        if (state := self.states.pop(sequence, None)) is None:
            return
        worker = state.worker
        worker.wanted.pop(state, None)
        worker.ended.append(state.number)
        del worker.sequences[state]
        if worker.sequences:
            return
        if self._workers.get(worker.key) is worker:
            del self._workers[worker.key]
        self._wanting.discard(worker)
        if worker.link and worker.worth_keeping and not (worker.asked or worker.unsent[0]):
            self._idle.append((worker.params, worker.link))
            if len(self._idle) > _IDLE_WORKERS:
                self._idle.pop(0)[1].close()
        else:
            self._hang_up(worker)

    def close(self) -> None:
        for sequence in list(self.states):
            self.forget(sequence)
        while self._idle:
            self._idle.pop()[1].close()
        self._server.close()

    def add(self, sequence: Sequence) -> MaskState:
        key = _key(sequence)
        worker = self._workers.get(key)
        if worker is None or (_is_single(sequence) and not _takes_more(worker)):
            worker = self._workers[key] = self._start(key, sequence.params)
        state = self.states[sequence] = MaskState(worker, next(self._numbers), sequence.prompt_len)
        worker.sequences[state] = sequence
        return state

    def _start(self, key: Hashable, params: SamplingParams) -> _Worker:
        for entry in [entry for entry in reversed(self._idle) if _may_follow(entry[0], params)]:
            self._idle.remove(entry)
            if entry[1].is_alive():
                return _Worker(key, params, entry[1], (None, params.stop_token_ids))
            entry[1].close()
        return self._new_worker(key, params)

    def _new_worker(self, key: Hashable, params: SamplingParams) -> _Worker:
        worker = _Worker(key, params, None, (_grammar(params), params.stop_token_ids))
        try:
            worker.link = self._server.new_worker()
        except OSError as error:
            log.warning("a grammar's worker could not be started: %s", error)
        return worker

    def _on_worker_lost(self, lost: _Worker) -> None:
        """It may have been killed from outside, and matchers can be made again from the tokens."""
        self._hang_up(lost)
        if lost.replaced:
            lost.failure = OVER_BUDGET if self._server.is_running else NO_WORKER
            log.warning("a request ends, since its grammar's worker has ended twice")
            return
        self._wanting.discard(lost)
        heir = None
        for state, sequence in lost.sequences.items():
            if heir is None or _is_single(sequence):
                heir = self._new_worker(lost.key, lost.params)
            heir.replaced, heir.sequences[state] = True, sequence
            state.worker, state.sent, state.asked_at = heir, sequence.prompt_len, 0
            self.has_answer(state, sequence)
        if heir and self._workers.get(lost.key) is lost:
            self._workers[lost.key] = heir

    def has_answer(self, state: MaskState, sequence: Sequence) -> bool:
        """Or will never have one. If neither, it is asked for."""
        worker, length = state.worker, len(sequence.tokens)
        if state.answered_at == length or worker.link is None:
            return True
        if state.asked_at != length:
            worker.wanted[state] = sequence
            self._wanting.add(worker)
        return False

    def exchange(self, wait_s: float) -> None:
        """Ask for the masks that are wanted, and take those that come within `wait_s`."""
        for worker in [worker for worker in self._wanting if not worker.asked]:
            self._wanting.remove(worker)
            if worker.link and worker.wanted:
                self._ask(worker, worker.link)
        for descriptor, _ in self._poller.poll(wait_s * 1000) if self._asking else ():
            self._receive(self._asking[descriptor])

    def _ask(self, worker: _Worker, link: WorkerLink) -> None:
        asked = []
        for state, sequence in worker.wanted.items():
            asked.append((state.number, sequence.tokens[state.sent :]))
            state.sent = state.asked_at = len(sequence.tokens)
        batch = *worker.unsent, worker.ended, asked
        worker.asked, worker.wanted = list(worker.wanted), {}
        worker.unsent, worker.ended = (None, None), []
        try:
            link.send(batch)
        except OSError:
            self._on_worker_lost(worker)
            return
        self._asking[link.fileno()] = worker
        self._poller.register(link, link.events)

    def _receive(self, worker: _Worker) -> None:
        link = worker.link
        assert link is not None
        try:
            answer = link.receive()
        except OSError:
            self._on_worker_lost(worker)
            return
        if answer is None:
            self._poller.modify(link, link.events)
            return
        self._stop_asking(link)
        masks, seconds, worker.worth_keeping = answer
        for state, mask in zip(worker.asked, masks, strict=True):
            state.mask, state.answered_at = mask, state.asked_at
        load = seconds / patience_s(len(masks))
        if worker.was_late:
            worker.slow_above = max(load / 2, 1)
        worker.slow = load > worker.slow_above
        worker.slow_above *= _RELAXING
        worker.asked, worker.was_late = [], False

    def _stop_asking(self, link: WorkerLink) -> None:
        if self._asking.pop(link.fileno(), None):
            self._poller.unregister(link)

    def _hang_up(self, worker: _Worker) -> None:
        if worker.link:
            self._stop_asking(worker.link)
            worker.link.close()
        worker.link, worker.asked = None, []


def patience_s(masks: int) -> float:
    return max(_PATIENCE_S, masks * _PATIENCE_A_MASK_S)


def _is_single(sequence: Sequence) -> bool:
    return sequence.request.group is None and sequence.params.n == 1


def _key(sequence: Sequence) -> Hashable:
    """The sequences of one request have the very same constraint."""
    params = sequence.params
    owner = (_grammar(params), params.cache_salt) if _is_single(sequence) else id(params.structured_outputs)
    return owner, params.stop_token_ids


def _takes_more(worker: _Worker) -> bool:
    healthy = worker.link and worker.worth_keeping and not worker.replaced
    return bool(healthy) and len(worker.sequences) < _SHARERS


def _may_follow(earlier: SamplingParams, params: SamplingParams) -> bool:
    """Only within a cache scope, or a quick answer would tell one tenant of another's grammar."""
    return earlier.cache_salt == params.cache_salt and _grammar(earlier) == _grammar(params)


def _grammar(params: SamplingParams) -> str:
    return (params.structured_outputs and params.structured_outputs.grammar) or ""
