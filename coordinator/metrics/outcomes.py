"""How a request counts against the SLO. The metrics and the recent window both judge by this."""

from typing import Literal

from splitserve.coordinator.metrics.observations import Ended

Outcome = Literal["met", "missed", "refused", "failed"]


def outcome_of(ended: Ended) -> Outcome | None:
    """None if it was promised nothing, or if its client left before there was anything to judge."""
    if ended.background:
        return None
    if ended.reason == "error":
        return "failed"
    if ended.missed:
        return "missed"
    return None if ended.missed is None or ended.ttft_s is None else "met"


def tpot_s(ended: Ended) -> float | None:
    return ended.decode_s / (ended.output_tokens - 1) if ended.output_tokens > 1 else None
