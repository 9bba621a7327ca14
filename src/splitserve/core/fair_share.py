"""Bounds what the many sequences of one request add to a step. Those that do not fit take turns."""

import bisect
from collections.abc import Callable

from splitserve.core.policy import LONGEST_STEP_S
from splitserve.core.sequence import Sequence
from splitserve.core.step import Chunk

SHARE_S = 0.06
"""How long one request's decoding may take in a step that others wait for."""

_LONE_STEPS = 4
"""Or as long as this many steps of one of its sequences, so that reading the weights stays a small part."""

_NEWCOMERS = 32
"""That may join a step which others wait for. What they cost is known only once they have run."""


def within_shares(
    decodes: list[Chunk], everyone: list[Sequence], seconds: Callable[[list[Chunk]], float]
) -> list[Chunk]:
    groups: dict[int, list[Chunk]] = {}
    for chunk in decodes:
        if (group := chunk.sequence.request.group) is not None:
            groups.setdefault(group, []).append(chunk)
    resting: set[Sequence] = set()
    for group, chunks in groups.items():
        newcomers = [chunk.sequence for chunk in chunks if not chunk.sequence.stepped]
        if len(newcomers) <= _NEWCOMERS and seconds(chunks) <= SHARE_S:
            continue
        alone = all(each.request.group == group for each in everyone)
        resting.update(() if alone else newcomers[_NEWCOMERS:])
        turns = [chunk for chunk in chunks if chunk.sequence not in resting]
        turns.sort(key=lambda chunk: chunk.start - chunk.sequence.prompt_len)
        fitting = _fitting(turns, LONGEST_STEP_S if alone else SHARE_S, seconds)
        resting.update(chunk.sequence for chunk in turns[fitting:])
    return [chunk for chunk in decodes if chunk.sequence not in resting] if resting else decodes


def _fitting(chunks: list[Chunk], share_s: float, seconds: Callable[[list[Chunk]], float]) -> int:
    limit_s = max(share_s, _LONE_STEPS * seconds(chunks[:1]))
    return bisect.bisect_right(range(1, len(chunks) + 1), limit_s, key=lambda count: seconds(chunks[:count]))
