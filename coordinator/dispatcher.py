"""The life of a request: queued, placed as an attempt, handed off, and placed again if the attempt fails."""

import bisect
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from operator import attrgetter

from coordinator.effects import Delivery, Effects, Failure
from coordinator.links import Link, Links
from coordinator.placement import Placement, fits, place
from coordinator.registry import Member, Registry
from coordinator.request import Request
from kv_transfer.protocol.messages import Branch, Cancel, Continue, Emitted, Fork, Granted, Park, Push
from paged_engine.core.forking import stem_params
from paged_engine.core.sampling_params import SamplingParams
from paged_engine.core.scoring import scoring_params

MOST_CRASHES = 3
"""A request may be what kills its nodes, so it is failed once this many died with no token in between."""

UNSERVABLE_S = 30.0
"""How long a request waits while no node could take it: long enough for one to restart."""


@dataclass(slots=True, eq=False)
class _Attempt:
    id: int
    request: Request
    target: Member
    link: Link | None
    """None once the target has the sequence to itself."""
    reader: Member
    backlog_tokens: int
    shared_tokens: int
    """Those whose blocks another choice accounts for."""
    moving: bool = False

    def involves(self, node: Member) -> bool:
        return node is self.target or (self.link is not None and node is self.link.source)


class Dispatcher:
    def __init__(self, registry: Registry, links: Links, ids: Iterator[int], effects: Effects) -> None:
        self._registry = registry
        self._links = links
        self._ids = ids
        self._effects = effects
        self._admissions = itertools.count()
        self._attempts: dict[int, _Attempt] = {}
        self._attempt_of: dict[int, _Attempt] = {}  # by admission number
        self._stem_of: dict[int, Request] = {}  # likewise, for choices that have not yet forked
        self.queue: list[Request] = []  # oldest first
        self.failed_transfers = 0
        self.failovers = 0
        self.moved = 0

    @property
    def requests(self) -> int:
        return len(self.queue) + len(self._attempts)

    def submit(self, prompt: list[int], params: SamplingParams) -> int:
        """Queue a request whose parameters are complete. Its choices' ids run on from the one returned."""
        if params.max_tokens is None or params.seed is None:
            raise ValueError("a request needs its max_tokens and its seed before it is queued")
        length, max_len = len(prompt), len(prompt) + params.max_tokens
        waiting = self.queue
        if params.n > 1 and length > 1:
            stem = Request(next(self._admissions), stem_params(params), prompt[:-1], length - 1, max_len)
            self.queue.append(stem)
            waiting = stem.choices
        for choice in range(params.n):
            waiting.append(Request(next(self._admissions), params, list(prompt), length, max_len, choice))
            if waiting is not self.queue:
                self._stem_of[waiting[-1].admission] = stem
        return waiting[-params.n].admission

    def score(self, prompt: list[int], params: SamplingParams) -> int:
        """Queue the scoring of a prompt of at least two tokens."""
        admission, length = next(self._admissions), len(prompt)
        self.queue.append(Request(admission, scoring_params(params), prompt, length, length + 1, scored=1))
        return admission

    def cancel(self, admission: int) -> None:
        if stem := self._stem_of.pop(admission, None):
            stem.choices = [choice for choice in stem.choices if choice.admission != admission]
            if stem.choices:
                return
            admission = stem.admission
        if attempt := self._attempt_of.get(admission):
            self._withdraw(attempt)
            return
        index = bisect.bisect_left(self.queue, admission, key=attrgetter("admission"))
        if index < len(self.queue) and self.queue[index].admission == admission:
            del self.queue[index]

    def dispatch(self) -> None:
        """Place waiting requests in order. Only one that no node could ever hold is passed over."""
        ready = self._registry.ready() if self.queue else []
        index = 0
        while ready and index < len(self.queue):
            request = self.queue[index]
            if placement := place(request, ready, self._links):
                self._begin(self.queue.pop(index), placement)
            elif any(fits(request, node) for node in ready):
                break
            else:
                index += 1

    def expire(self, now: float) -> None:
        ready = self._registry.ready()
        for request in list(self.queue):
            if any(fits(request, node) for node in ready):
                request.unservable_since = None
            elif request.unservable_since is None:
                request.unservable_since = now
            elif now - request.unservable_since > UNSERVABLE_S:
                self.queue.remove(request)
                self._fail(request, f"No node could take the request for {UNSERVABLE_S:g} s.")

    def depends_on(self, node: Member) -> bool:
        return any(attempt.involves(node) for attempt in self._attempts.values())

    def running_on(self, node: Member) -> list[Request]:
        """The requests that the node has to itself, oldest first."""
        requests = (a.request for a in self._attempts.values() if a.target is node and a.link is None)
        return sorted(requests, key=attrgetter("admission"))

    def move(self, request: Request, link: Link) -> None:
        """Hand a sequence over from the link's source, as if that node had just read it as a prompt."""
        old = self._attempt_of[request.admission]
        self._end(old)
        new = self._begin(request, Placement(link.target, link))
        self._registry.send(link.source, Park(old.id, new.id, len(request.tokens)))
        new.moving = True

    def on_granted(self, node: Member, grant: Granted) -> None:
        attempt = self._attempts.get(grant.attempt)
        if attempt and attempt.target is node and attempt.link:
            self._registry.send(attempt.link.source, Push(attempt.request.spec(), attempt.link.id, grant))

    def on_tokens(self, node: Member, rows: list[Emitted]) -> None:
        for attempt_id, position, token, cached_tokens in rows:
            attempt = self._attempts.get(attempt_id)
            if attempt is None or not attempt.involves(node):
                continue
            request = attempt.request
            if node is attempt.target:
                self.moved += attempt.moving
                attempt.link, attempt.moving = None, False
            if request.choices:
                if node is attempt.target:
                    self._fork(attempt)
                continue
            if position != request.next_position:
                continue  # both ends of a handoff report its token
            if attempt.backlog_tokens:
                self._clear_backlog(attempt)
            if request.scored is None:
                request.tokens.append(token.id)
                attempt.target.load.tokens += 1
            else:
                request.scored += 1
            request.crashes = 0
            self._effects.deliveries.append(Delivery(request.admission, token, cached_tokens))
            if token.finish_reason:
                self._end(attempt)

    def on_held(self, node: Member, attempts: list[int]) -> None:
        for attempt in attempts:
            if attempt not in self._attempts:
                self._registry.send(node, Cancel(attempt))

    def link_of(self, attempt_id: int) -> Link | None:
        attempt = self._attempts.get(attempt_id)
        return attempt.link if attempt else None

    def on_evicted_grant(self, attempt_id: int) -> None:
        if attempt := self._attempts.get(attempt_id):
            self._requeue(attempt)

    def on_link_failed(self, link: Link) -> None:
        for attempt in [attempt for attempt in self._attempts.values() if attempt.link is link]:
            self.failed_transfers += 1
            attempt.request.recompute_on = attempt.target
            self._requeue(attempt)

    def on_node_lost(self, node: Member, *, crashed: bool) -> None:
        for attempt in [attempt for attempt in self._attempts.values() if attempt.involves(node)]:
            attempt.request.crashes += crashed
            if attempt.request.crashes < MOST_CRASHES:
                self.failovers += 1
                self._requeue(attempt)
            else:
                self._withdraw(attempt)
                self._fail(
                    attempt.request, f"{MOST_CRASHES} nodes in a row failed while serving the request."
                )

    def _begin(self, request: Request, placement: Placement) -> _Attempt:
        target, link = placement
        attempt = self._open(request, placement, len(request.tokens))
        self._registry.send(target, Continue(attempt.id, request.spec(), link.id if link else None))
        return attempt

    def _fork(self, stem: _Attempt) -> None:
        self._end(stem)
        choices, branches = stem.request.choices, []
        full = stem.request.prompt_len - stem.request.prompt_len % stem.target.info.block_size
        for choice in choices:
            del self._stem_of[choice.admission]
            attempt = self._open(choice, Placement(stem.target), 0, full if choice is not choices[0] else 0)
            branches.append(Branch(attempt.id, choice.admission, choice.choice))
        self._registry.send(stem.target, Fork(stem.id, choices[0].spec(), branches))

    def _open(self, request: Request, placement: Placement, backlog: int, shared: int = 0) -> _Attempt:
        target, link = placement
        attempt = _Attempt(next(self._ids), request, target, link, placement.reader, backlog, shared)
        self._attempts[attempt.id] = self._attempt_of[request.admission] = attempt
        request.recompute_on = None
        target.load.sequences += 1
        target.load.tokens += len(request.tokens) - shared
        attempt.reader.load.backlog_tokens += backlog
        return attempt

    def _clear_backlog(self, attempt: _Attempt) -> None:
        attempt.reader.load.backlog_tokens -= attempt.backlog_tokens
        attempt.backlog_tokens = 0

    def _end(self, attempt: _Attempt) -> None:
        del self._attempts[attempt.id], self._attempt_of[attempt.request.admission]
        self._clear_backlog(attempt)
        attempt.target.load.sequences -= 1
        attempt.target.load.tokens -= len(attempt.request.tokens) - attempt.shared_tokens

    def _withdraw(self, attempt: _Attempt) -> None:
        self._end(attempt)
        self._registry.send(attempt.target, Cancel(attempt.id))
        if attempt.link:
            self._registry.send(attempt.link.source, Cancel(attempt.id))

    def _requeue(self, attempt: _Attempt) -> None:
        self._withdraw(attempt)
        bisect.insort(self.queue, attempt.request, key=attrgetter("admission"))

    def _fail(self, request: Request, reason: str) -> None:
        for failed in request.choices or [request]:
            self._stem_of.pop(failed.admission, None)
            self._effects.failures.append(Failure(failed.admission, reason))
