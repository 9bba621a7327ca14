"""A model's arithmetic and bytes, and from those and a data sheet an estimate of its cost model."""

from dataclasses import dataclass
from typing import Self

from splitserve.core.cost_model import CostModel
from splitserve.hardware.formats import DataSheet
from splitserve.models.config import ModelConfig

LINK_EFFICIENCY = 0.7
_ATTENTION_EFFICIENCY = 0.6
"""Of that of a matrix product."""
_LAYER_S = 20e-6
"""Launches and small kernels."""
_ALL_REDUCE_S = 12e-6
_USABLE_MEMORY = 0.9
_WORKSPACE_BYTES = 2e9


@dataclass(frozen=True)
class ModelShape:
    config: ModelConfig
    weight_bytes: float
    streamed_bytes: float
    """Those that a step reads: all but an embedding that is not also the head."""
    token_flops: float
    head_flops: float
    pair_flops: float
    kv_bytes: float
    """Of one token."""

    @classmethod
    def of(cls, config: ModelConfig, *, narrow: bool = False) -> Self:
        """`narrow` weights are int8, with their scales."""
        bytes_per_weight = 1.04 if narrow else 2
        weights = config.count_parameters()
        table = config.vocab_size * config.hidden_size
        in_layers = weights - table * (1 if config.tie_word_embeddings else 2)
        per_head = config.num_hidden_layers * config.head_dim
        attention = 4 * per_head * config.num_attention_heads, 4 * per_head * config.num_key_value_heads
        sizes = weights * bytes_per_weight, (in_layers + table) * bytes_per_weight
        return cls(config, *sizes, 2 * in_layers, 2 * table, *attention)

    def kv_bytes_on(self, cards: int) -> float:
        """KV heads are repeated once there are more cards than heads."""
        return self.kv_bytes * max(cards / self.config.num_key_value_heads, 1)


def estimate_cost(shape: ModelShape, card: DataSheet, cards: int) -> CostModel:
    """`cards` share each layer by tensor parallelism."""
    flops = cards * card.teraflops * 1e12 * card.arithmetic_efficiency
    bandwidth = cards * card.memory_gigabytes_per_s * 1e9 * card.memory_efficiency
    layers, reductions = shape.config.num_hidden_layers, 2 * shape.config.num_hidden_layers * (cards > 1)
    ring_bytes = reductions * 2 * shape.config.hidden_size * 2 * (cards - 1) / cards
    return CostModel(
        step_s=shape.streamed_bytes / bandwidth + layers * _LAYER_S + reductions * _ALL_REDUCE_S,
        token_s=shape.token_flops / flops + ring_bytes / (card.link_gigabytes_per_s * 1e9 * LINK_EFFICIENCY),
        pair_s=shape.pair_flops / flops / _ATTENTION_EFFICIENCY,
        sequence_s=shape.head_flops / flops + 8 * shape.config.vocab_size * cards / bandwidth,
        read_s=shape.kv_bytes_on(cards) / bandwidth,
    )


def kv_tokens(shape: ModelShape, card: DataSheet, cards: int) -> int:
    """0 if the weights leave no room."""
    free = cards * (card.memory_gigabytes * 1e9 * _USABLE_MEMORY - _WORKSPACE_BYTES) - shape.weight_bytes
    return max(int(free / shape.kv_bytes_on(cards)), 0)
