"""Has each guided sequence's next mask computed beside the forward pass, by its request's worker.

A step waits only a moment for a mask. A sequence whose mask is late sits that step out, and while its
request's masks stay slow, it joins only the steps for which its mask is already there.
"""

import itertools
import logging
import math
import select
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from paged_engine.core.grammar_budget import Budget
from paged_engine.core.sampling_params import SamplingParams
from paged_engine.core.sequence import DEAD_END, NO_TOKEN, NO_WORKER, OVER_BUDGET, Sequence, Token
from paged_engine.grammars.worker_link import ForkServer, WorkerLink
from paged_engine.sampler import Row
from paged_kernels.sampling import Masks

log = logging.getLogger(__name__)

_PATIENCE_S = 0.002
_PATIENCE_A_MASK_S = 0.0002
"""For each, if that is more. Ordinary masks take less."""
_PATIENCE_SHARE = 0.25
"""Of the time that the step has taken, if that is more."""
_LONE_PATIENCE_S = 0.02
"""If every row of the step is waiting, so that going on would help nobody."""
_RELAXING = 1.05
"""By this much with each batch, so that a slow request is tried beside the forward pass again."""
_IDLE_WORKERS = 16
"""They keep their compiled grammars."""


@dataclass(slots=True, eq=False)
class _Request:
    """Those of a request's sequences that are on this node, and their worker."""

    params: SamplingParams
    link: WorkerLink | None
    """None once it has failed."""
    unsent: tuple[str | None, tuple[int, ...] | None]
    """The grammar and the stop ids, unless the worker has them."""
    failure: Token = NO_WORKER
    replaced: bool = False
    sequences: dict["_State", Sequence] = field(default_factory=dict)
    wanted: dict["_State", Sequence] = field(default_factory=dict)
    asked: list["_State"] = field(default_factory=list)
    ended: list[int] = field(default_factory=list)
    was_late: bool = False
    slow: bool = False
    slow_above: float = math.inf
    """A batch's time, over what a step would wait for it."""
    worth_keeping: bool = False


@dataclass(slots=True, eq=False)
class _State:
    """Of one sequence. Each of its positions is a count of the sequence's tokens."""

    request: _Request
    number: int
    sent: int
    asked_at: int = 0
    answered_at: int = 0
    late_at: int = 0
    mask: bytes | None = None


class GrammarMasks:
    """A scheduler's `Readiness`. Call `exchange` before and after each step, and `close` at the end."""

    def __init__(self, tokenizer_file: Path, vocabulary: int, budget: Budget = Budget()) -> None:  # noqa: B008
        definition = tokenizer_file.read_bytes() if tokenizer_file.is_file() else b""
        self._server = ForkServer(definition, vocabulary, budget)
        self._numbers = itertools.count()
        self._states: dict[Sequence, _State] = {}
        self._requests: dict[tuple[int, tuple[int, ...]], _Request] = {}
        self._idle: list[tuple[SamplingParams, WorkerLink]] = []
        self._wanting: set[_Request] = set()
        self._asking: dict[int, _Request] = {}  # by descriptor
        self._poller = select.poll()
        self._step_began = 0.0

    @property
    def busy(self) -> bool:
        return bool(self._wanting or self._asking)

    def is_ready(self, sequence: Sequence) -> bool:
        if sequence.params.structured_outputs is None:
            return True
        state, length = self._states.get(sequence) or self._add(sequence), len(sequence.tokens)
        on_time = state.late_at != length and not state.request.slow
        if not sequence.pending:  # its next token is in flight
            return on_time
        return self._has_answer(state, sequence) or (on_time and state.answered_at > 0)

    def forget(self, sequence: Sequence) -> None:
        if (state := self._states.pop(sequence, None)) is None:
            return
        request = state.request
        request.wanted.pop(state, None)
        request.ended.append(state.number)
        del request.sequences[state]
        if request.sequences:
            return
        del self._requests[_key(request.params)]
        self._wanting.discard(request)
        if request.link and request.worth_keeping and not request.asked:
            self._idle.append((request.params, request.link))
            if len(self._idle) > _IDLE_WORKERS:
                self._idle.pop(0)[1].close()
        else:
            self._hang_up(request)

    def exchange(self, wait_s: float = 0.0) -> None:
        """Ask for the masks that are wanted, and take those that come within `wait_s`."""
        if self.busy:
            self._exchange(wait_s)
        self._step_began = time.monotonic()

    def take(self, rows: list[Row]) -> tuple[Masks | None, dict[int, Token]]:
        """The rows' masks, and what each guided row without one yields in place of its sample."""
        if not self._states:
            return None, {}
        guided = {i: row for i, row in enumerate(rows) if isinstance(row, Sequence) and row in self._states}
        self._await(list(guided.values()), len(rows))
        masks, instead = {}, {}
        for index, sequence in guided.items():
            state = self._states[sequence]
            if not self._has_answer(state, sequence):
                instead[index], state.late_at = NO_TOKEN, len(sequence.tokens)
                state.request.was_late |= not state.request.slow
            elif state.answered_at != len(sequence.tokens):
                instead[index] = state.request.failure
            elif state.mask is None:
                instead[index] = DEAD_END
            else:
                masks[index] = state.mask
        if not masks:
            return None, instead
        bits = np.frombuffer(b"".join(masks.values()), np.int32).reshape(len(masks), -1)
        return Masks(np.array(list(masks), np.int32), bits), instead

    def close(self) -> None:
        for sequence in list(self._states):
            self.forget(sequence)
        while self._idle:
            self._idle.pop()[1].close()
        self._server.close()

    def _add(self, sequence: Sequence) -> _State:
        params = sequence.params
        if (key := _key(params)) not in self._requests:
            self._requests[key] = self._start(params)
        request = self._requests[key]
        state = self._states[sequence] = _State(request, next(self._numbers), sequence.prompt_len)
        request.sequences[state] = sequence
        return state

    def _start(self, params: SamplingParams) -> _Request:
        grammar = _grammar(params)
        for entry in [entry for entry in reversed(self._idle) if _may_follow(entry[0], params)]:
            self._idle.remove(entry)
            if entry[1].is_alive():
                return _Request(params, entry[1], (None, params.stop_token_ids))
            entry[1].close()
        return _Request(params, self._new_worker(), (grammar, params.stop_token_ids))

    def _new_worker(self) -> WorkerLink | None:
        try:
            return self._server.new_worker()
        except OSError as error:
            log.warning("a grammar's worker could not be started: %s", error)
            return None

    def _on_worker_lost(self, request: _Request) -> None:
        """The first may have been killed from outside, and matchers can be made again from the tokens."""
        unanswered = [state for state in request.asked if state in request.sequences]
        self._hang_up(request)
        if request.replaced:
            request.failure = OVER_BUDGET if self._server.is_running else NO_WORKER
            log.warning("a request ends, since its grammar's worker has ended twice")
            return
        request.replaced, request.link = True, self._new_worker()
        request.unsent = _grammar(request.params), request.params.stop_token_ids
        for state, sequence in request.sequences.items():
            state.sent = sequence.prompt_len
        request.wanted |= {state: request.sequences[state] for state in unanswered}
        self._wanting.add(request)

    def _has_answer(self, state: _State, sequence: Sequence) -> bool:
        """Or will never have one. If neither, it is asked for."""
        request, length = state.request, len(sequence.tokens)
        if state.answered_at == length or request.link is None:
            return True
        if state.asked_at != length:
            request.wanted[state] = sequence
            self._wanting.add(request)
        return False

    def _await(self, sequences: list[Sequence], rows: int) -> None:
        began = time.monotonic()
        patience_s = max(_patience_s(len(sequences)), _PATIENCE_SHARE * (began - self._step_began))
        missing = [(self._states[sequence], sequence) for sequence in sequences]
        while missing := [each for each in missing if not self._has_answer(*each)]:
            limit_s = max(patience_s, _LONE_PATIENCE_S) if len(missing) == rows else patience_s
            left_s = began + limit_s - time.monotonic()
            hopeful = left_s > 0 and not all(state.request.slow for state, _ in missing)
            self._exchange(left_s if hopeful else 0)
            if not hopeful:
                return

    def _exchange(self, wait_s: float) -> None:
        for request in [request for request in self._wanting if not request.asked]:
            self._wanting.remove(request)
            if request.link and request.wanted:
                self._ask(request, request.link)
        for descriptor, _ in self._poller.poll(wait_s * 1000) if self._asking else ():
            self._receive(self._asking[descriptor])

    def _ask(self, request: _Request, link: WorkerLink) -> None:
        asked = []
        for state, sequence in request.wanted.items():
            asked.append((state.number, sequence.tokens[state.sent :]))
            state.sent = state.asked_at = len(sequence.tokens)
        batch = *request.unsent, request.ended, asked
        request.asked, request.wanted = list(request.wanted), {}
        request.unsent, request.ended = (None, None), []
        try:
            link.send(batch)
        except OSError:
            self._on_worker_lost(request)
            return
        self._asking[link.fileno()] = request
        self._poller.register(link, link.events)

    def _receive(self, request: _Request) -> None:
        link = request.link
        assert link is not None
        try:
            answer = link.receive()
        except OSError:
            self._on_worker_lost(request)
            return
        if answer is None:
            self._poller.modify(link, link.events)
            return
        self._stop_asking(link)
        masks, seconds, request.worth_keeping = answer
        for state, mask in zip(request.asked, masks, strict=True):
            state.mask, state.answered_at = mask, state.asked_at
        load = seconds / _patience_s(len(masks))
        if request.was_late:
            request.slow_above = max(load / 2, 1)
        request.slow = load > request.slow_above
        request.slow_above *= _RELAXING
        request.asked, request.was_late = [], False

    def _stop_asking(self, link: WorkerLink) -> None:
        if self._asking.pop(link.fileno(), None):
            self._poller.unregister(link)

    def _hang_up(self, request: _Request) -> None:
        if request.link:
            self._stop_asking(request.link)
            request.link.close()
        request.link, request.asked = None, []


def _patience_s(masks: int) -> float:
    return max(_PATIENCE_S, masks * _PATIENCE_A_MASK_S)


def _key(params: SamplingParams) -> tuple[int, tuple[int, ...]]:
    """The sequences of one request have the very same constraint."""
    return id(params.structured_outputs), params.stop_token_ids


def _may_follow(earlier: SamplingParams, params: SamplingParams) -> bool:
    """Only within a cache scope, or a quick answer would tell one tenant of another's grammar."""
    return earlier.cache_salt == params.cache_salt and _grammar(earlier) == _grammar(params)


def _grammar(params: SamplingParams) -> str:
    return (params.structured_outputs and params.structured_outputs.grammar) or ""
