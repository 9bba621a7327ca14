"""Made-up traffic of four common kinds. Its requests have lengths, and no times yet."""

import random
from collections import deque
from collections.abc import Iterator
from itertools import count, islice
from typing import NamedTuple

from splitserve.core.slo import Slo
from splitserve.traces.options import WorkloadName
from splitserve.traces.trace import Segment, Trace, TraceRequest


class _Kind(NamedTuple):
    prompt: tuple[int, int]
    """The fewest and most tokens; in a chat, of each new message."""
    output: tuple[int, int]
    slo: Slo


_KINDS: dict[WorkloadName, _Kind] = {
    "support-chat": _Kind((700, 1200), (100, 300), Slo(ttft_s=2.0)),
    "summarise": _Kind((3000, 6000), (100, 300), Slo(ttft_s=10.0)),
    "code-qa": _Kind((800, 1000), (50, 200), Slo(ttft_s=1.5)),
    "multi-turn": _Kind((30, 150), (50, 200), Slo(ttft_s=1.0)),
}
_SYSTEM_PROMPT = Segment(0, 256)
_TURNS = (2, 6)
_FEWEST_OPEN_CHATS, _MOST_OPEN_CHATS = 2, 64
_REQUESTS_PER_OPEN_CHAT = 8
"""Twice a chat's mean length, so that a short run also reaches the late turns."""


def named_workload(name: WorkloadName, requests: int, seed: int | None) -> Trace:
    kind, rng = _KINDS[name], random.Random(f"lengths {seed or 0}")
    if name == "multi-turn":
        at_once = min(max(requests // _REQUESTS_PER_OPEN_CHAT, _FEWEST_OPEN_CHATS), _MOST_OPEN_CHATS)
        drawn = _chats_in_turn(kind, at_once, rng)
    else:
        drawn = (TraceRequest(0.0, rng.randint(*kind.prompt), rng.randint(*kind.output)) for _ in count())
    return Trace(name, list(islice(drawn, requests)), kind.slo)


def _chats_in_turn(kind: _Kind, at_once: int, rng: random.Random) -> Iterator[TraceRequest]:
    ids = count(_SYSTEM_PROMPT.id + 1)
    chats = deque(_chat(kind, ids, rng) for _ in range(at_once))
    while True:
        if request := next(chats[0], None):
            yield request
            chats.rotate(-1)
        else:
            chats[0] = _chat(kind, ids, rng)


def _chat(kind: _Kind, ids: Iterator[int], rng: random.Random) -> Iterator[TraceRequest]:
    history = [_SYSTEM_PROMPT]
    for _ in range(rng.randint(*_TURNS)):
        history.append(Segment(next(ids), rng.randint(*kind.prompt)))
        reply = Segment(next(ids), rng.randint(*kind.output))
        yield TraceRequest(0.0, sum(segment.tokens for segment in history), reply.tokens, tuple(history))
        history.append(reply)
