"""The norms of the hidden state."""

from dataclasses import dataclass

from splitserve.kernels.operands import Norm
from splitserve.models.layers.linear import Linear, Parameter
from splitserve.models.layers.part import Part, Weights


@dataclass(frozen=True)
class RMSNorm(Part):
    module: str
    size: int
    eps: float

    def weights(self) -> list[Linear | Parameter]:
        return [self._parameter("weight")]

    def load(self, weights: Weights) -> Norm:
        return Norm(weights.floats(self._parameter("weight")), self.eps)

    def _parameter(self, name: str) -> Parameter:
        return Parameter(f"{self.module}.{name}", (self.size,))


class LayerNorm(RMSNorm):
    """It first takes the mean away, and adds a bias at the end."""

    def weights(self) -> list[Linear | Parameter]:
        return [*super().weights(), self._parameter("bias")]

    def load(self, weights: Weights) -> Norm:
        return super().load(weights)._replace(bias=weights.floats(self._parameter("bias")))
