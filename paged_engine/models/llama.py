"""Llama: a pre-norm decoder with RMSNorm, rotary grouped-query attention and SwiGLU."""

from typing import TYPE_CHECKING

from torch import Tensor

from paged_engine.models.layers import Attention, Embedding, Head, RMSNorm, SwiGLU, Workspace, keep_samples
from paged_kernels.interface import Update

if TYPE_CHECKING:  # so that a model can run where pydantic is not installed
    from paged_engine.config import ModelConfig
    from paged_engine.models.weights import Weights


class LlamaLayer:
    def __init__(self, config: "ModelConfig", weights: "Weights", name: str) -> None:
        self.attention_norm = RMSNorm(weights.vector(f"{name}.input_layernorm"), config.rms_norm_eps)
        self.attention = Attention(
            qkv=weights.matrix(*(f"{name}.self_attn.{part}_proj" for part in "qkv")),
            output=weights.matrix(f"{name}.self_attn.o_proj"),
        )
        self.mlp_norm = RMSNorm(weights.vector(f"{name}.post_attention_layernorm"), config.rms_norm_eps)
        self.mlp = SwiGLU(
            gate_up=weights.matrix(f"{name}.mlp.gate_proj", f"{name}.mlp.up_proj", gated=True),
            down=weights.matrix(f"{name}.mlp.down_proj"),
        )

    def __call__(
        self, work: Workspace, x: Tensor, update: Update | None, cache: Tensor, *, last: bool
    ) -> tuple[Tensor, Update]:
        """The hidden state is `x + update`. Each norm does the add that comes before it."""
        rows = work.batch.num_tokens
        normed = self.attention_norm(work, x, rows, add=update)
        if last:
            x, rows = keep_samples(work, x), work.batch.num_samples
        update = self.attention(work, normed, cache, samples_only=last)
        normed = self.mlp_norm(work, x, rows, add=update)
        return x, self.mlp(work, normed, rows)


class Llama:
    def __init__(self, config: "ModelConfig", weights: "Weights") -> None:
        self.embedding = Embedding(weights.matrix("model.embed_tokens"))
        self.layers = [
            LlamaLayer(config, weights, f"model.layers.{index}") for index in range(config.num_hidden_layers)
        ]
        self.head = Head(
            RMSNorm(weights.vector("model.norm"), config.rms_norm_eps),
            self.embedding.table if config.tie_word_embeddings else weights.matrix("lm_head"),
        )

    def forward(self, work: Workspace, pool: Tensor) -> None:
        x, update = self.embedding(work), None  # [tokens, hidden]
        for layer, cache in zip(self.layers, pool.unbind(1), strict=True):
            x, update = layer(work, x, update, cache, last=layer is self.layers[-1])
        self.head(work, x, add=update)  # [samples, vocabulary]
