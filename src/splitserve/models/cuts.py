"""Which part of each of a checkpoint's tensors a rank loads. It imports no torch, so that it fails fast."""

from typing import NamedTuple

from splitserve.core.sharding import MOST_RANKS, Shard, Sharding, tensor_sizes
from splitserve.errors import SetupError
from splitserve.models.config import ModelConfig
from splitserve.options import EngineOptions

_UNIT = 64
"""Cuts fall on multiples of this, which keeps int8's groups and the kernels' tiles whole."""


class Cut(NamedTuple):
    """The runs to keep along one dimension. Matrices are [outputs, inputs]."""

    dim: int
    runs: list[range]


def inner_columns(config: ModelConfig, shard: Shard) -> range:
    return shard.columns(config.intermediate_size, _UNIT)


def vocabulary_columns(config: ModelConfig, shard: Shard) -> range:
    return shard.columns(config.vocab_size, _UNIT)


def cuts_of(config: ModelConfig, shard: Shard) -> dict[str, Cut | None]:
    """Tensors that are not named are whole. None marks a bias that the first part adds for all."""
    if shard.sharding.tensor == 1:
        return {}
    parts, size = config.family.parts, config.head_dim
    query_width, key_width = config.num_attention_heads * size, config.num_key_value_heads * size
    queries, keys = (
        range(heads.start * size, heads.stop * size)
        for heads in (shard.heads(config.num_attention_heads), shard.heads(config.num_key_value_heads))
    )
    fused = [queries, _moved(keys, query_width), _moved(keys, query_width + key_width)]
    inner = [inner_columns(config, shard)]
    layer = dict(zip(parts.qkv, [[queries], [keys], [keys]] if parts.qkv[1:] else [fused], strict=True))
    layer |= dict.fromkeys(parts.mlp_input, inner)
    words = Cut(0, [vocabulary_columns(config, shard)])
    cuts: dict[str, Cut | None] = {f"{table}.weight": words for table in (parts.embedding, parts.head)}
    for index in shard.layers(config.num_hidden_layers):
        prefix = f"{parts.layer}.{index}"
        for name, runs in layer.items():
            cuts[f"{prefix}.{name}.weight"] = cuts[f"{prefix}.{name}.bias"] = Cut(0, runs)
        for name, runs in ((parts.attention_output, [queries]), (parts.mlp_output, inner)):
            cuts[f"{prefix}.{name}.weight"] = Cut(1, runs)
            if shard.part:
                cuts[f"{prefix}.{name}.bias"] = None
    return cuts


def check_sizes(config: ModelConfig, options: EngineOptions) -> None:
    """Refuse a size that the model cannot be divided by, whichever role it is for."""
    queries, keys, layers = config.num_attention_heads, config.num_key_value_heads, config.num_hidden_layers
    narrowest = min(config.intermediate_size, config.vocab_size)
    sizes = [size for size in tensor_sizes(queries, keys) if size <= narrowest]
    widest = Sharding()
    for role, prefix in (("mixed", "--"), ("prefill", "--prefill-"), ("decode", "--decode-")):
        sharding = options.sharding_of(role)
        if sharding.tensor not in sizes:
            raise SetupError(
                f"{prefix}tensor-parallel-size {sharding.tensor} does not divide the {queries} query heads "
                f"and {keys} KV heads of {options.model}. These sizes do: {', '.join(map(str, sizes))}."
            )
        if sharding.pipeline > layers:
            raise SetupError(
                f"{prefix}pipeline-parallel-size {sharding.pipeline} is more than the {layers} layers of "
                f"{options.model}."
            )
        widest = max(widest, sharding, key=lambda each: each.ranks)
    if widest.ranks > MOST_RANKS:
        raise SetupError(f"A node can have {MOST_RANKS} ranks, not {widest.tensor} x {widest.pipeline}.")
    if widest.ranks > 1 and options.async_scheduling:
        raise SetupError("--async-scheduling needs a node of one rank: the others must be told each token.")


def _moved(run: range, by: int) -> range:
    return range(run.start + by, run.stop + by)
