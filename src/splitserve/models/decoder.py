"""The pre-norm decoder that every family is a case of."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from torch import Tensor

from splitserve.core.sharding import ALL, Shard
from splitserve.kernels.interface import HeadNorms, Norm
from splitserve.models.layers import MLP, Attention, Embedding, Head, Workspace
from splitserve.models.residual import Residual

if TYPE_CHECKING:  # so that a model can run where pydantic is not installed
    from splitserve.models.checkpoint.weights import Weights
    from splitserve.models.config import ModelConfig


class DecoderLayer:
    def __init__(self, config: "ModelConfig", weights: "Weights", index: int) -> None:
        parts = config.family.parts
        layer = f"{parts.layer}.{index}"
        gains = [weights.floats(f"{layer}.{name}.weight") for name in parts.head_norms]
        self.attention_norm = _norm(config, weights, f"{layer}.{parts.attention_norm}")
        self.attention = Attention(
            qkv=weights.matrix(*(f"{layer}.{name}" for name in parts.qkv)),
            output=weights.matrix(f"{layer}.{parts.attention_output}"),
            head_norms=HeadNorms(gains[0], gains[1], config.norm_eps) if gains else None,
            window=config.window(index),
        )
        self.mlp_norm = _norm(config, weights, f"{layer}.{parts.mlp_norm}")
        inputs = [f"{layer}.{name}" for name in parts.mlp_input]
        self.mlp = MLP(
            up=weights.matrix(*inputs, gated=len(inputs) == 2),
            down=weights.matrix(f"{layer}.{parts.mlp_output}"),
        )

    def __call__(self, work: Workspace, hidden: Residual, cache: Tensor, *, last: bool) -> None:
        normed = hidden.norm(self.attention_norm)
        if last:
            hidden.keep_samples()
        hidden.add(self.attention(work, normed, cache, samples_only=last))
        hidden.add(self.mlp(work, hidden.norm(self.mlp_norm), hidden.rows))


class Decoder:
    """The layers of one shard, with the embedding if they are the first, and the head if the last."""

    def __init__(
        self,
        config: "ModelConfig",
        weights: "Weights",
        shard: Shard = ALL,
        residual: Callable[[Workspace], Residual] = Residual,
    ) -> None:
        parts = config.family.parts
        self._residual = residual
        self.embedding = self.head = None
        if shard.first:
            self.embedding = Embedding(
                weights.matrix(parts.embedding),
                weights.floats(f"{parts.positions}.weight") if parts.positions else None,
            )
        self.layers = [
            DecoderLayer(config, weights, index) for index in shard.layers(config.num_hidden_layers)
        ]
        if shard.last:
            norm, tied = _norm(config, weights, parts.final_norm), config.tie_word_embeddings
            table = self.embedding.table if tied and self.embedding else None
            self.head = Head(norm, table or weights.matrix(parts.embedding if tied else parts.head))

    def forward(self, work: Workspace, pool: Tensor) -> None:
        hidden = self._residual(work)  # [tokens, hidden]
        if self.embedding:
            hidden.embed(self.embedding)
        else:
            hidden.receive()
        for layer, cache in zip(self.layers, pool.unbind(1), strict=True):
            layer(work, hidden, cache, last=self.head is not None and layer is self.layers[-1])
        if self.head:
            hidden.project(self.head)  # [samples, vocabulary]
        else:
            hidden.send(self.layers[-1].mlp_norm)


def _norm(config: "ModelConfig", weights: "Weights", name: str) -> Norm:
    bias = weights.floats(f"{name}.bias") if config.family.layer_norm else None
    return Norm(weights.floats(f"{name}.weight"), config.norm_eps, bias)
