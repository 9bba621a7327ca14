"""Bounds what the many sequences of one request add to a step. Those that do not fit take turns."""

import bisect
from collections.abc import Callable

from paged_engine.core.policy import LONGEST_STEP_S
from paged_engine.core.sequence import Sequence
from paged_engine.core.step import Chunk

SHARE_S = 0.06
"""How long one request's decoding may take in a step that others wait for."""

_LONE_STEPS = 4
"""Or as long as this many steps of one of its sequences, so that reading the weights stays a small part."""


def within_shares(
    decodes: list[Chunk], everyone: list[Sequence], seconds: Callable[[list[Chunk]], float]
) -> list[Chunk]:
    groups: dict[int, list[Chunk]] = {}
    for chunk in decodes:
        if chunk.sequence.group is not None:
            groups.setdefault(chunk.sequence.group, []).append(chunk)
    resting: set[Sequence] = set()
    for group, chunks in groups.items():
        if seconds(chunks) > SHARE_S:
            share_s = LONGEST_STEP_S if all(each.group == group for each in everyone) else SHARE_S
            chunks.sort(key=lambda chunk: chunk.start - chunk.sequence.prompt_len)
            resting.update(chunk.sequence for chunk in chunks[_fitting(chunks, share_s, seconds) :])
    return [chunk for chunk in decodes if chunk.sequence not in resting] if resting else decodes


def _fitting(chunks: list[Chunk], share_s: float, seconds: Callable[[list[Chunk]], float]) -> int:
    limit_s = max(share_s, _LONE_STEPS * seconds(chunks[:1]))
    return bisect.bisect_right(range(1, len(chunks) + 1), limit_s, key=lambda count: seconds(chunks[:count]))
