"""A model's config.json, checked and reduced to the fields that change its results."""

import contextlib
import json
from pathlib import Path
from typing import Any, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    PositiveFloat,
    PositiveInt,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from paged_engine.core.errors import SetupError

ARCHITECTURES = {"llama": "LlamaForCausalLM"}
"""The supported values of `model_type`, each with the class name that checkpoints give it."""

ROPE_TYPES = ("default", "linear", "dynamic", "llama3", "yarn")
MAX_HEAD_DIM = 256


class RopeConfig(BaseModel):
    """Rotary position embedding. Names are those of config.json."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    rope_type: str = "default"
    rope_theta: PositiveFloat = 10_000.0
    factor: PositiveFloat = 1.0
    original_max_position_embeddings: PositiveInt | None = None
    # llama3
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    # yarn
    beta_fast: PositiveFloat = 32.0
    beta_slow: PositiveFloat = 1.0
    truncate: bool = True
    attention_factor: PositiveFloat | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None

    @model_validator(mode="after")
    def _is_usable(self) -> Self:
        if self.rope_theta <= 1:
            raise ValueError("rope_theta must be more than 1")
        if self.low_freq_factor >= self.high_freq_factor:
            raise ValueError("low_freq_factor must be less than high_freq_factor")
        return self


class ModelConfig(BaseModel):
    """Names and defaults are those of config.json."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    model_type: str
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt
    head_dim: PositiveInt
    max_position_embeddings: PositiveInt = 2048
    rms_norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    rope: RopeConfig

    @model_validator(mode="after")
    def _heads_are_usable(self) -> Self:
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
        if self.head_dim % 2 or self.head_dim > MAX_HEAD_DIM:
            raise ValueError(f"the head size must be even and at most {MAX_HEAD_DIM}, not {self.head_dim}")
        return self

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor that the checkpoint must hold."""
        hidden, inner = self.hidden_size, self.intermediate_size
        queries, keys = self.num_attention_heads * self.head_dim, self.num_key_value_heads * self.head_dim
        projections = {
            "self_attn.q_proj": (queries, hidden, self.attention_bias),
            "self_attn.k_proj": (keys, hidden, self.attention_bias),
            "self_attn.v_proj": (keys, hidden, self.attention_bias),
            "self_attn.o_proj": (hidden, queries, self.attention_bias),
            "mlp.gate_proj": (inner, hidden, self.mlp_bias),
            "mlp.up_proj": (inner, hidden, self.mlp_bias),
            "mlp.down_proj": (hidden, inner, self.mlp_bias),
        }
        shapes: dict[str, tuple[int, ...]] = {
            "model.embed_tokens.weight": (self.vocab_size, hidden),
            "model.norm.weight": (hidden,),
        }
        if not self.tie_word_embeddings:
            shapes["lm_head.weight"] = (self.vocab_size, hidden)
        for index in range(self.num_hidden_layers):
            layer = f"model.layers.{index}"
            shapes[f"{layer}.input_layernorm.weight"] = (hidden,)
            shapes[f"{layer}.post_attention_layernorm.weight"] = (hidden,)
            for name, (outputs, inputs, has_bias) in projections.items():
                shapes[f"{layer}.{name}.weight"] = (outputs, inputs)
                if has_bias:
                    shapes[f"{layer}.{name}.bias"] = (outputs,)
        return shapes


def read_json(path: Path) -> dict[str, Any]:
    """Read one of a checkpoint's JSON files, all of which hold an object."""
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise SetupError(f"{path} is not valid JSON ({error}). Download or export it again.") from error
    if not isinstance(content, dict):
        raise SetupError(f"{path} should hold a JSON object. Download or export it again.")
    return content


def read_config(path: Path, model: str) -> ModelConfig:
    """Read the config.json of `model`, and refuse whatever the engine would compute wrongly."""
    fields = _without_nulls(read_json(path))
    _check_architecture(fields, model)
    heads, hidden = fields.get("num_attention_heads"), fields.get("hidden_size")
    fields.setdefault("num_key_value_heads", heads)
    with contextlib.suppress(ValidationError):  # validating the whole config names the field at fault
        hidden, heads = TypeAdapter(tuple[PositiveInt, PositiveInt]).validate_python((hidden, heads))
        fields.setdefault("head_dim", hidden // heads)
    try:
        return ModelConfig.model_validate(fields | {"rope": _rope_fields(fields, model)})
    except ValidationError as error:
        first = error.errors()[0]
        problem = ": ".join([*map(str, first["loc"]), first["msg"].removeprefix("Value error, ")])
        raise SetupError(f"{path} is not usable: {problem}.") from error


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _check_architecture(fields: dict[str, Any], model: str) -> None:
    model_type = str(fields.get("model_type", "unnamed"))
    expected = ARCHITECTURES.get(model_type)
    names = fields.get("architectures") or [expected or model_type]
    names = names if isinstance(names, list) else [names]
    # Early Llama checkpoints spell the name with other capitals.
    if expected is None or expected.lower() not in [str(name).lower() for name in names]:
        raise SetupError(
            f"{model} has the architecture {names[0]} (model type {model_type}), which is not supported. "
            f"Supported: {', '.join(ARCHITECTURES.values())}."
        )
    if "quantization_config" in fields:
        raise SetupError(f"{model} is quantized, which is not supported. Use its 16-bit or 32-bit original.")
    if fields.get("hidden_act", "silu") not in ("silu", "swish"):
        raise SetupError(f"{model} uses the activation {fields['hidden_act']}; only silu is supported.")


def _rope_fields(fields: dict[str, Any], model: str) -> dict[str, Any]:
    """Merge the two spellings: `rope_theta` beside `rope_scaling`, and all in `rope_parameters`."""
    given = fields.get("rope_scaling") or fields.get("rope_parameters") or {}
    if not isinstance(given, dict):
        raise SetupError(f"The RoPE settings in the config.json of {model} should be a JSON object.")
    rope: dict[str, Any] = {
        name: fields[name] for name in ("rope_theta", "partial_rotary_factor") if name in fields
    }
    rope |= _without_nulls(given)
    kind = rope.setdefault("rope_type", rope.get("type", "default"))
    if kind not in ROPE_TYPES:
        raise SetupError(
            f"{model} uses the RoPE type {kind}, which is not supported. Supported: {', '.join(ROPE_TYPES)}."
        )
    if rope.get("partial_rotary_factor", 1) != 1:
        raise SetupError(f"{model} applies RoPE to only part of each head, which is not supported.")
    if kind != "default" and "factor" not in rope:
        raise SetupError(f"The config.json of {model} gives no factor for its RoPE type, {kind}.")
    if kind in ("llama3", "yarn"):
        original = "original_max_position_embeddings"
        rope[original] = fields.get(original, rope.get(original, fields.get("max_position_embeddings", 2048)))
    return rope
