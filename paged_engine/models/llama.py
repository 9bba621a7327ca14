"""Llama: a pre-norm decoder with RMSNorm, rotary grouped-query attention and SwiGLU."""

from torch import Tensor

from paged_engine.config import ModelConfig
from paged_engine.models.layers import Attention, Embedding, Head, RMSNorm, SwiGLU, Workspace, keep_samples
from paged_engine.models.weights import Weights


class LlamaLayer:
    def __init__(self, config: ModelConfig, weights: Weights, name: str) -> None:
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

    def __call__(self, work: Workspace, x: Tensor, cache: Tensor, *, last: bool) -> Tensor:
        rows = work.batch.num_tokens
        normed = self.attention_norm(work, x, rows)
        if last:
            x, rows = keep_samples(work, x), work.batch.num_samples
        self.attention(work, normed, cache, add_to=x, samples_only=last)  # x += attention(norm(x))
        self.mlp(work, self.mlp_norm(work, x, rows), rows, add_to=x)  # x += mlp(norm(x))
        return x


class Llama:
    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        self.embedding = Embedding(weights.matrix("model.embed_tokens"))
        self.layers = [
            LlamaLayer(config, weights, f"model.layers.{index}") for index in range(config.num_hidden_layers)
        ]
        self.head = Head(
            RMSNorm(weights.vector("model.norm"), config.rms_norm_eps),
            self.embedding.table if config.tie_word_embeddings else weights.matrix("lm_head"),
        )

    def forward(self, work: Workspace, pool: Tensor) -> None:
        x = self.embedding(work)  # [tokens, hidden]
        for index, layer in enumerate(self.layers):
            x = layer(work, x, pool[:, index], last=layer is self.layers[-1])
        self.head(work, x)  # [samples, vocabulary]
