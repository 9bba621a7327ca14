"""Limits on a request's latency."""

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
    def max_step_s(self) -> float | None:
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
