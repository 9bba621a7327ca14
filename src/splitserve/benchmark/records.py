"""What a load is made of, and what comes back. Times are in seconds."""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple


class Request(NamedTuple):
    prompt: str | list[int]
    prompt_tokens: int
    output_tokens: int
    arrival: float = 0.0
    """When it is due, from the start of the load."""


class Failure(NamedTuple):
    reason: str
    """One of a few fixed phrases, so that failures can be counted by it."""
    detail: str

    def __str__(self) -> str:
        return f"{self.reason}: {self.detail}"


@dataclass(slots=True)
class Reply:
    sent: float
    ended: float = 0.0
    arrivals: list[float] = field(default_factory=list)
    """When each chunk that held tokens came."""
    prompt_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    queued: float = 0.0
    """How long after it was due the request was sent."""
    failure: Failure | None = None

    @property
    def rejected(self) -> bool:
        """The server chose not to take it, which misses an SLO but is no fault."""
        return self.failure is not None and self.failure.reason == "HTTP 429"

    @property
    def ttft(self) -> float:
        return self.arrivals[0] - self.sent

    @property
    def e2el(self) -> float:
        return self.arrivals[-1] - self.sent

    @property
    def gaps(self) -> list[float]:
        return [later - earlier for earlier, later in pairwise(self.arrivals)]

    @property
    def tpot(self) -> float | None:
        """The first chunk's share of the tokens came before the span that is timed, so it is left out."""
        chunks = len(self.arrivals)
        if chunks < 2 or self.output_tokens < 2:
            return None
        in_first = max(self.output_tokens / chunks, 1)
        return (self.arrivals[-1] - self.arrivals[0]) / (self.output_tokens - in_first)
