"""The pre-norm decoder that every family is a case of."""

from typing import TYPE_CHECKING

from torch import Tensor

from paged_engine.models.layers import MLP, Attention, Embedding, Head, Workspace, add_and_norm, keep_samples
from paged_kernels.interface import HeadNorms, Norm, Update

if TYPE_CHECKING:  # so that a model can run where pydantic is not installed
    from paged_engine.config import ModelConfig
    from paged_engine.models.weights import Weights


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

    def __call__(
        self, work: Workspace, x: Tensor, update: Update | None, cache: Tensor, *, last: bool
    ) -> tuple[Tensor, Update]:
        """The hidden state is `x + update`. Each norm does the add that comes before it."""
        rows = work.batch.num_tokens
        normed = add_and_norm(work, x, update, self.attention_norm, rows)
        if last:
            x, rows = keep_samples(work, x), work.batch.num_samples
        update = self.attention(work, normed, cache, samples_only=last)
        normed = add_and_norm(work, x, update, self.mlp_norm, rows)
        return x, self.mlp(work, normed, rows)


class Decoder:
    def __init__(self, config: "ModelConfig", weights: "Weights") -> None:
        parts = config.family.parts
        self.embedding = Embedding(
            weights.matrix(parts.embedding),
            weights.floats(f"{parts.positions}.weight") if parts.positions else None,
        )
        self.layers = [DecoderLayer(config, weights, index) for index in range(config.num_hidden_layers)]
        self.head = Head(
            _norm(config, weights, parts.final_norm),
            self.embedding.table if config.tie_word_embeddings else weights.matrix(parts.head),
        )

    def forward(self, work: Workspace, pool: Tensor) -> None:
        x, update = self.embedding(work), None  # [tokens, hidden]
        for layer, cache in zip(self.layers, pool.unbind(1), strict=True):
            x, update = layer(work, x, update, cache, last=layer is self.layers[-1])
        self.head(work, x, add=update)  # [samples, vocabulary]


def _norm(config: "ModelConfig", weights: "Weights", name: str) -> Norm:
    bias = weights.floats(f"{name}.bias") if config.family.layer_norm else None
    return Norm(weights.floats(f"{name}.weight"), config.norm_eps, bias)
