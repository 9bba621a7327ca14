"""What sets a family of models apart. Families import no torch, so that a bad checkpoint fails fast."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

Fields = Mapping[str, Any]


@dataclass(frozen=True)
class Parts:
    """The names of a checkpoint's modules. Which of them exist decides the model's structure."""

    embedding: str
    final_norm: str
    layer: str
    """Layer i's modules, which are those below, are named `{layer}.{i}.{module}`."""
    attention_norm: str
    qkv: tuple[str, ...]
    """Three matrices, or one that holds them all."""
    attention_output: str
    mlp_norm: str
    mlp_input: tuple[str, ...]
    """A gate and an up matrix make a SwiGLU. One matrix alone is followed by GELU."""
    mlp_output: str
    head_norms: tuple[str, ...] = ()
    """The RMSNorms of each query head and of each key head."""
    positions: str | None = None
    """A table of learned positions, beside `embedding`, in place of RoPE."""
    head: str = "lm_head"


@dataclass(frozen=True)
class Family:
    architecture: str
    """The class name in config.json."""
    parts: Parts
    choices: Mapping[str, tuple[object, ...]]
    """Fields of config.json, each with the only values that are computed correctly."""
    settings: Callable[[Fields], Fields]
    """From config.json, those fields of `ModelConfig` that not every family has."""
    defaults: Fields = field(default_factory=dict)
    """What transformers assumes for a field that is absent, where `ModelConfig` does not."""
    spellings: Mapping[str, str] = field(default_factory=dict)
    """Fields of `ModelConfig`, each with its other name in config.json."""
    layer_norm: bool = False
    """Whether norms are LayerNorm, with a bias, and not RMSNorm."""
    transposed: bool = False
    """Whether the layers' matrices are stored [inputs, outputs]."""
    optional_prefix: str = ""
    """The start of tensors' names, which some checkpoints leave out."""
    buffers: tuple[str, ...] = ()
    """The last parts of the names of tensors that some checkpoints hold, and that follow from config.json."""
