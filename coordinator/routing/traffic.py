"""Which revision a new request goes to.

The operator's weights are copied to every node, and come back with those that join, so they outlive the
coordinator.
"""

import logging
import math
from collections.abc import Mapping

from splitserve.coordinator.membership.revisions import name_of
from splitserve.protocol.messages import Weights

log = logging.getLogger(__name__)

_STRIDE = (math.sqrt(5) - 1) / 2
"""Multiples of it spread evenly over any stretch of requests, and fall into step with no client's pattern."""


def shares_of(weights: Mapping[str, float], ready: Mapping[str, int]) -> dict[str, float]:
    """Of the revisions that take new requests. `ready` counts the nodes of those that have any.

    Revisions that `weights` does not name share by their nodes, but only if no weighted one is ready.
    """
    parts: dict[str, float] = {each: w for each in ready if (w := weights.get(name_of(each), 0))}
    parts = parts or {each: nodes for each, nodes in ready.items() if name_of(each) not in weights}
    total = sum(parts.values())
    return {each: part / total for each, part in parts.items()}


class TrafficSplit:
    def __init__(self) -> None:
        self.weights = Weights(0, {})
        self._set_here = False
        self._position = 0.0

    def shares(self, ready: Mapping[str, int]) -> dict[str, float]:
        return shares_of(self.weights.by_name, ready)

    def choose(self, ready: Mapping[str, int]) -> str | None:
        left = self._position = (self._position + _STRIDE) % 1
        chosen = None
        for chosen, share in self.shares(ready).items():  # noqa: B007
            if (left := left - share) < 0:
                break
        return chosen

    def set(self, by_name: dict[str, float]) -> None:
        self.weights, self._set_here = Weights(self.weights.version + 1, by_name), True
        log.info("traffic is split %s", _in_words(by_name))

    def recall(self, remembered: Weights) -> bool:
        """Take note of what a node has brought. Returns whether the other nodes must be told."""
        if remembered.version < self.weights.version or remembered == self.weights:
            return False
        if self._set_here:  # it is the newer word, whatever its number
            self.weights = Weights(remembered.version + 1, self.weights.by_name)
        else:
            self.weights = remembered
            log.info("traffic is split %s, as before this coordinator", _in_words(remembered.by_name))
        return True


def _in_words(by_name: dict[str, float]) -> str:
    return " ".join(f"{name!s:.63}={weight:g}" for name, weight in by_name.items()) or "by ready nodes"
