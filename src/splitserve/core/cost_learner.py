"""Corrects a cost model from the steps that run: a Kalman filter on the logarithms of its terms."""

import math
from operator import mul

from splitserve.core.cost_model import CostModel, Work

_FIRST_DOUBT = 0.25**2
_STEP_NOISE = 0.15**2
_LASTING_DOUBT = 0.025**2
"""Of each term, and again of all together, since a machine that slows down mostly slows every term.

It stays out of the covariance: doubt that grew there would let noise carry off a term that no step shows.
"""
_LARGEST_ERROR = 0.4
"""One pause of the process says nothing about the next step."""


class CostLearner:
    def __init__(self, cost: CostModel) -> None:
        self.cost = cost
        size = len(cost.terms)
        self._covariance = [[_FIRST_DOUBT * (1 + (i == j)) / 2 for j in range(size)] for i in range(size)]

    def observe(self, work: Work, seconds: float) -> None:
        cost, predicted_s = self.cost, self.cost.seconds(work)
        error = min(max(math.log(max(seconds, 1e-9) / predicted_s), -_LARGEST_ERROR), _LARGEST_ERROR)
        shares = [part_s / predicted_s for part_s in _parts(cost, work)]
        spread = [sum(map(mul, row, shares)) for row in self._covariance]
        total = sum(map(mul, spread, shares)) + _STEP_NOISE
        self._covariance = [
            [entry - a * b / total for entry, b in zip(row, spread, strict=True)]
            for row, a in zip(self._covariance, spread, strict=True)
        ]
        gains = [a + _LASTING_DOUBT * (1 + share) for a, share in zip(spread, shares, strict=True)]
        scale = error / (sum(map(mul, gains, shares)) + _STEP_NOISE)
        cost.step_s, cost.token_s, cost.pair_s, cost.sequence_s, cost.read_s = (
            term * math.exp(scale * gain) for term, gain in zip(cost.terms, gains, strict=True)
        )


def _parts(cost: CostModel, work: Work) -> tuple[float, ...]:
    """The seconds that each term accounts for. They sum to the prediction."""
    tokens_s, sequences_s = work.tokens * cost.token_s, work.sequences * cost.sequence_s
    weights_s = math.hypot(cost.step_s, tokens_s + sequences_s)
    exposed = (tokens_s + sequences_s) / weights_s
    pairs_s, reads_s = work.pairs * cost.pair_s, work.context * cost.read_s
    return cost.step_s**2 / weights_s, tokens_s * exposed, pairs_s, sequences_s * exposed, reads_s
