"""Requests as times and lengths, whatever they were read from."""

from dataclasses import dataclass, field
from typing import NamedTuple

from splitserve.core.slo import Slo


class Segment(NamedTuple):
    """A run of prompt tokens. Prompts that begin with equal segments begin with equal tokens."""

    id: int
    tokens: int


class TraceRequest(NamedTuple):
    at_s: float
    prompt_tokens: int
    output_tokens: int
    prefix: tuple[Segment, ...] = ()
    """At most `prompt_tokens` in all. The rest of the prompt is shared with nothing."""


@dataclass(frozen=True)
class Trace:
    name: str
    requests: list[TraceRequest]
    """At least one, in order of time from 0. Every length is at least 1."""
    slo: Slo = field(default_factory=Slo)
    """The limits that a named workload comes with."""
    texts: list[str] | None = None
    """The real prompt of each request, before any scaling, if the file held them."""
    notes: tuple[str, ...] = ()
    """What was assumed or left out in reading it, to be shown to the user."""

    @property
    def rate(self) -> float:
        """Requests a second; inf if all come at once."""
        span_s = self.requests[-1].at_s
        return (len(self.requests) - 1) / span_s if span_s else float("inf")
