"""What has been placed on a node. The coordinator counts this itself, so it is never out of date."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol


class Sized(Protocol):
    """What a node's load counts of a request."""

    tokens: list[int]
    prompt_len: int
    expected_tokens: int
    pace_s: float | None
    own_pace: bool


class PrefillWork(NamedTuple):
    """The part of a prompt that a node has to compute."""

    tokens: int
    pairs: int
    background: bool
    """Later requests overtake it, so it is in nobody's way."""
    urgent: bool
    """It overtakes all but its own kind."""


@dataclass(slots=True, eq=False)
class Load:
    sequences: int = 0
    decoding: int = 0
    """Those of them whose prompts have been read."""
    tokens: int = 0
    """Of the sequences: prompts, and outputs so far."""
    output_tokens: int = 0
    expected_tokens: int = 0
    """The sum of the lengths that their outputs are expected to reach."""
    paces: Counter[float] = field(default_factory=Counter)
    pace_s: float | None = None
    """The shortest of the paces that the server's limits give them."""
    own_paces: Counter[float] = field(default_factory=Counter)
    own_pace_s: float | None = None
    """The shortest of those that they asked for."""
    backlog_tokens: int = 0
    """Prompt tokens that the node has still to read, for itself or for a peer."""
    foreground_tokens: int = 0
    foreground_pairs: int = 0
    """The part of that which a new request would wait behind."""
    urgent_tokens: int = 0
    prefill_since: float = 0.0
    """When the node began the oldest prompt of that part."""
    prefill_from: float = 0.0
    """When it began the last one that it finished."""
    prefill_due_at: float | None = None
    """When the newest is due."""
    turn: int = 0
    """The last placement that it had a part in."""

    @property
    def busy(self) -> bool:
        return bool(self.decoding or self.backlog_tokens)

    def add_sequence(self, request: Sized, shared_tokens: int) -> None:
        pace_s = request.pace_s
        self.sequences += 1
        self.tokens += len(request.tokens) - shared_tokens
        self.output_tokens += len(request.tokens) - request.prompt_len
        self.expected_tokens += request.expected_tokens
        if pace_s and request.own_pace:
            self.own_paces[pace_s] += 1
            self.own_pace_s = min(self.own_pace_s or pace_s, pace_s)
        elif pace_s:
            self.paces[pace_s] += 1
            self.pace_s = min(self.pace_s or pace_s, pace_s)

    def remove_sequence(self, request: Sized, shared_tokens: int) -> None:
        pace_s = request.pace_s
        self.sequences -= 1
        self.tokens -= len(request.tokens) - shared_tokens
        self.output_tokens -= len(request.tokens) - request.prompt_len
        self.expected_tokens -= request.expected_tokens
        if pace_s:
            paces = self.own_paces if request.own_pace else self.paces
            paces[pace_s] -= 1
            if not paces[pace_s]:
                del paces[pace_s]
                self.pace_s = min(self.paces, default=None)
                self.own_pace_s = min(self.own_paces, default=None)

    def add_prefill(self, prefill: PrefillWork, due_at: float | None, now: float) -> None:
        self.backlog_tokens += prefill.tokens
        if prefill.background:
            return
        if not self.foreground_tokens:
            self.prefill_since = now
        self.foreground_tokens += prefill.tokens
        self.foreground_pairs += prefill.pairs
        self.urgent_tokens += prefill.tokens * prefill.urgent
        if not prefill.urgent or self.urgent_tokens == self.foreground_tokens:
            self.prefill_due_at = due_at

    def remove_prefill(self, prefill: PrefillWork) -> None:
        self.backlog_tokens -= prefill.tokens
        if not prefill.background:
            self.foreground_tokens -= prefill.tokens
            self.foreground_pairs -= prefill.pairs
            self.urgent_tokens -= prefill.tokens * prefill.urgent
