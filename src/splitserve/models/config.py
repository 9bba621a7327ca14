"""A model's config.json, checked and reduced to the fields that change its results."""

import contextlib
import json
import math
from collections.abc import Container
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from splitserve.errors import SetupError
from splitserve.models.families import FAMILIES
from splitserve.models.families.family import Family

ROPE_TYPES = ("default", "linear", "dynamic", "llama3", "yarn")
MAX_HEAD_DIM = 256

_COMMON_FIELDS = (
    "model_type",
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "max_position_embeddings",
    "norm_eps",
    "tie_word_embeddings",
)
"""Read from every config.json. Any other field counts only if the family asks for it."""

_UNSUPPORTED_FIELDS = {
    "per_layer_config": "gives layers settings of their own",
    "attention_chunk_size": "confines attention to chunks",
    "kv_sharing_modes": "shares KV between layers",
    "configuration_files": "replaces config.json with another file",
    "transformers_weights": "takes the weights from a file with another name",
}
"""Transformers acts on these whatever the family."""


class RopeConfig(BaseModel):
    """Rotary position embedding. Names are those of config.json."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    rope_type: str = "default"
    rope_theta: PositiveFloat = 10_000.0
    factor: float = Field(default=1.0, gt=0, le=1e6)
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
    """Names and defaults are those of Llama's config.json, where it has the field."""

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
    """The longest context, once YaRN has stretched it."""
    norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    sliding_window: PositiveInt | None = None
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...] | None = None
    max_window_layers: NonNegativeInt = 0
    """Unless `layer_types` says which layers have the window, it is all but this many at the start."""
    rope: RopeConfig | None
    """None if positions are learned."""

    @model_validator(mode="after")
    def _heads_are_usable(self) -> Self:
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
        if self.head_dim % 2 or self.head_dim > MAX_HEAD_DIM:
            raise ValueError(f"the head size must be even and at most {MAX_HEAD_DIM}, not {self.head_dim}")
        return self

    @model_validator(mode="after")
    def _layer_types_are_usable(self) -> Self:
        if self.layer_types is not None and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError(f"layer_types must have an entry for each of {self.num_hidden_layers} layers")
        if self.sliding_window is None and "sliding_attention" in (self.layer_types or ()):
            raise ValueError("layer_types has sliding_attention, but the sliding window is off")
        return self

    @property
    def family(self) -> Family:
        return FAMILIES[self.model_type]

    def window(self, layer: int) -> int | None:
        """How many positions a query of that layer sees, if not all."""
        types = self.layer_types
        slides = types[layer] == "sliding_attention" if types else layer >= self.max_window_layers
        if slides and self.sliding_window and self.sliding_window < self.max_position_embeddings:
            return self.sliding_window
        return None

    def matching(self, tensors: Container[str]) -> Self:
        """A checkpoint with a head of its own is not tied, whatever config.json says, as in transformers."""
        own_head = f"{self.family.parts.head}.weight" in tensors
        return self.model_copy(update={"tie_word_embeddings": False}) if own_head else self

    def count_parameters(self) -> int:
        return sum(math.prod(shape) for shape in self.tensor_shapes().values())

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor that the checkpoint must hold. Matrices are [outputs, inputs], however stored."""
        parts, hidden, inner = self.family.parts, self.hidden_size, self.intermediate_size
        queries, keys = self.num_attention_heads * self.head_dim, self.num_key_value_heads * self.head_dim
        qkv_widths = (queries, keys, keys) if len(parts.qkv) == 3 else (queries + 2 * keys,)
        norm = ((hidden,), self.family.layer_norm)
        # Each module's shape, and whether it has a bias.
        layer: dict[str, tuple[tuple[int, ...], bool]] = {
            **dict.fromkeys((parts.attention_norm, parts.mlp_norm), norm),
            **{n: ((width, hidden), self.qkv_bias) for n, width in zip(parts.qkv, qkv_widths, strict=True)},
            **dict.fromkeys(parts.head_norms, ((self.head_dim,), False)),
            parts.attention_output: ((hidden, queries), self.output_bias),
            **dict.fromkeys(parts.mlp_input, ((inner, hidden), self.mlp_bias)),
            parts.mlp_output: ((hidden, inner), self.mlp_bias),
        }
        table = ((self.vocab_size, hidden), False)
        modules: dict[str, tuple[tuple[int, ...], bool]] = {parts.embedding: table, parts.final_norm: norm}
        if parts.positions:
            modules[parts.positions] = ((self.max_position_embeddings, hidden), False)
        if not self.tie_word_embeddings:
            modules[parts.head] = table
        for index in range(self.num_hidden_layers):
            modules |= {f"{parts.layer}.{index}.{name}": module for name, module in layer.items()}
        weights = {f"{name}.weight": shape for name, (shape, _) in modules.items()}
        return weights | {f"{name}.bias": shape[:1] for name, (shape, biased) in modules.items() if biased}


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
    given = read_json(path)
    family = _find_family(_without_nulls(given), model)
    fields = _without_nulls({**family.defaults, **given})  # a null overrides a default, as in transformers
    _check_choices(family, fields, model)
    common = {name: fields.get(name, fields.get(family.spellings.get(name, name))) for name in _COMMON_FIELDS}
    common["norm_eps"] = fields.get(family.spellings["norm_eps"])  # transformers does not know our name
    settings = _without_nulls({**common, **family.settings(fields)})
    _imply_sizes(settings, family)
    settings["rope"] = None if family.parts.positions else _rope_fields(fields, model)
    try:
        config = _stretched(ModelConfig.model_validate(settings), fields)
    except ValidationError as error:
        first = error.errors()[0]
        place = [family.spellings.get(name, name) for name in map(str, first["loc"])]
        problem = ": ".join([*place, first["msg"].removeprefix("Value error, ")])
        raise SetupError(f"{path} is not usable: {problem}.") from error
    if "sliding_window" not in family.settings(fields):
        _refuse_window(config, fields, model)
    return config


def _stretched(config: ModelConfig, fields: dict[str, Any]) -> ModelConfig:
    """YaRN reaches `factor` times the original length, which max_position_embeddings may or may not say.

    Where no original length is stated, nothing shows that max_position_embeddings has yet to be stretched.
    """
    rope, original = config.rope, "original_max_position_embeddings"
    if rope is None or rope.rope_type != "yarn" or not (fields.get(original) or _rope(fields).get(original)):
        return config
    reach = int(rope.factor * (rope.original_max_position_embeddings or 0))
    return config.model_copy(update={"max_position_embeddings": max(config.max_position_embeddings, reach)})


def _refuse_window(config: ModelConfig, fields: dict[str, Any], model: str) -> None:
    """Transformers would read the prompt without it, and then generate from a cache that is cut to it."""
    window, types = fields.get("sliding_window"), fields.get("layer_types", "sliding_attention")
    if isinstance(window, int) and window < config.max_position_embeddings and "sliding" in str(types):
        raise SetupError(
            f"{model} sets sliding_window, which {config.family.architecture} does not have. Remove it from "
            "config.json, or if the model was trained with it, declare the model as Mistral."
        )


def _imply_sizes(settings: dict[str, Any], family: Family) -> None:
    heads, hidden = settings.get("num_attention_heads"), settings.get("hidden_size")
    settings.setdefault("num_key_value_heads", heads)
    with contextlib.suppress(ValidationError):  # validating the whole config names the field at fault
        hidden, heads = TypeAdapter(tuple[PositiveInt, PositiveInt]).validate_python((hidden, heads))
        settings.setdefault("head_dim", hidden // heads)
        if len(family.parts.mlp_input) == 1:
            settings.setdefault("intermediate_size", 4 * hidden)


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _find_family(fields: dict[str, Any], model: str) -> Family:
    supported = f"Supported: {', '.join(family.architecture for family in FAMILIES.values())}."
    if fields.get("auto_map"):
        raise SetupError(
            f"{model} asks to run code of its own (auto_map in config.json), which is never done. {supported}"
        )
    model_type = str(fields.get("model_type", "unnamed"))
    family = FAMILIES.get(model_type)
    names = fields.get("architectures") or [family.architecture if family else model_type]
    names = names if isinstance(names, list) else [names]
    # Early Llama checkpoints spell the name with other capitals.
    if family is None or family.architecture.lower() not in [str(name).lower() for name in names]:
        raise SetupError(
            f"{model} has the architecture {names[0]} (model type {model_type}), which is not supported. "
            f"{supported}"
        )
    return family


def _check_choices(family: Family, fields: dict[str, Any], model: str) -> None:
    if "quantization_config" in fields:
        raise SetupError(
            f"{model} is quantized, which is not supported. "
            "Use its 16-bit or 32-bit original, with --quantization int8 if need be."
        )
    for name, effect in _UNSUPPORTED_FIELDS.items():
        if fields.get(name):
            raise SetupError(f"{model} sets {name}, which {effect} and is not supported.")
    for name, values in {"is_causal": (True,), **family.choices}.items():
        if name in fields and fields[name] not in values:
            raise SetupError(
                f"{model} sets {name} to {json.dumps(fields[name])}, which is not supported. "
                f"Supported: {', '.join(map(json.dumps, values))}."
            )


def _rope(fields: dict[str, Any]) -> Any:
    return fields.get("rope_scaling") or fields.get("rope_parameters") or {}


def _rope_fields(fields: dict[str, Any], model: str) -> dict[str, Any]:
    """Merge the two spellings: `rope_theta` beside `rope_scaling`, and all in `rope_parameters`."""
    given = _rope(fields)
    if not isinstance(given, dict):
        raise SetupError(f"The RoPE settings in the config.json of {model} should be a JSON object.")
    if any(isinstance(value, dict) for value in given.values()):
        raise SetupError(f"{model} has RoPE settings for each type of layer, which is not supported.")
    rope: dict[str, Any] = {
        name: fields[name] for name in ("rope_theta", "partial_rotary_factor") if name in fields
    }
    rope |= _without_nulls(given)
    if given.get("truncate", True) is None:  # as in transformers
        rope["truncate"] = False
    theta, newer = rope.get("rope_theta", RopeConfig().rope_theta), fields.get("rope_parameters")
    if isinstance(newer, dict) and (newer.get("rope_theta") or theta) != theta:
        raise SetupError(
            f"In the config.json of {model}, rope_scaling replaces all of rope_parameters, and so its "
            f"rope_theta of {newer['rope_theta']}. Move the fields of rope_scaling into rope_parameters."
        )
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
