"""What a request is promised: limits on its latency, and its place in the order."""

from dataclasses import dataclass
from typing import Literal

Limit = Literal["ttft", "tpot", "itl"]

_TPOT_SHARE = 0.9
_ITL_SHARE = 0.5
"""One slow step breaks a limit on gaps, and a sequence that is handed over may wait out two."""


@dataclass(frozen=True, slots=True)
class Slo:
    ttft_s: float | None = None
    tpot_s: float | None = None
    """On the mean gap between a request's tokens."""
    itl_s: float | None = None
    """On its longest gap."""

    def __bool__(self) -> bool:
        return any((self.ttft_s, self.tpot_s, self.itl_s))

    def __or__(self, other: "Slo") -> "Slo":
        """Where both set a limit, `other` wins."""
        return Slo(other.ttft_s or self.ttft_s, other.tpot_s or self.tpot_s, other.itl_s or self.itl_s)

    @property
    def pace_s(self) -> float | None:
        """The longest step that a node should plan while it decodes such a request."""
        limits = ((self.tpot_s, _TPOT_SHARE), (self.itl_s, _ITL_SHARE))
        return min((limit * share for limit, share in limits if limit), default=None)

    def missed_by(self, ttft_s: float, tpot_s: float, longest_gap_s: float) -> tuple[Limit, ...]:
        checks: tuple[tuple[Limit, float, float | None], ...] = (
            ("ttft", ttft_s, self.ttft_s),
            ("tpot", tpot_s, self.tpot_s),
            ("itl", longest_gap_s, self.itl_s),
        )
        return tuple(name for name, value, limit in checks if limit and value > limit)


@dataclass(frozen=True, slots=True)
class Terms:
    """What the API knows of a request beside its tokens."""

    priority: int = 0
    """Lower goes first. Above 0 is background traffic."""
    slo: Slo = Slo()
    """The request's own limits, which replace the server's."""
    bulk: bool = False
    """It is one of several prompts in a request, which no limit on a first token was meant for."""
    waited_s: float = 0.0
    """Spent in the API, which counts towards its first token."""
    revision: str | None = None
    """The name that the request asks for, or the id that an earlier part of it was given."""
    longest_prompt: int = 0
    """Of all the request's prompts, which must fit one revision."""
    group: int | None = None
    """Names a request of several sequences, which together get only a share of a node's step."""
