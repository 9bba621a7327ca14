"""The settings of rotary position embedding. `rope_table.py` turns them into rotations."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, model_validator

from splitserve.errors import SetupError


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
    # longrope
    short_factor: tuple[PositiveFloat, ...] = ()
    long_factor: tuple[PositiveFloat, ...] = ()
    factors_in_use: Literal["short", "long"] | None = None
    """Not of config.json: see `for_context`."""
    partial_rotary_factor: float = Field(default=1.0, gt=0, le=1)

    @model_validator(mode="after")
    def _is_usable(self) -> Self:
        if self.rope_theta <= 1:
            raise ValueError("rope_theta must be more than 1")
        if self.low_freq_factor >= self.high_freq_factor:
            raise ValueError("low_freq_factor must be less than high_freq_factor")
        if self.rope_type == "longrope" and self.original_max_position_embeddings == 1:
            raise ValueError("original_max_position_embeddings must be more than 1")
        return self

    def rotary_dim(self, head_dim: int) -> int:
        """How many of a head's leading dims are rotated."""
        return int(head_dim * self.partial_rotary_factor)

    def check_heads(self, head_dim: int) -> None:
        pairs, odd = divmod(self.rotary_dim(head_dim), 2)
        if odd or not pairs:
            raise ValueError("partial_rotary_factor must leave an even part of each head to rotate")
        if self.rope_type == "longrope" and {len(self.short_factor), len(self.long_factor)} != {pairs}:
            raise ValueError(f"short_factor and long_factor must each have {pairs} numbers")

    def for_context(self, max_model_len: int) -> Self:
        """LongRoPE takes one set of factors for every sequence, as in vLLM.

        Transformers chooses by each sequence's length, so that a later token changes the KV of earlier ones.
        """
        if self.rope_type != "longrope":
            return self
        long = max_model_len > (self.original_max_position_embeddings or 0)
        return self.model_copy(update={"factors_in_use": "long" if long else "short"})


def rope_section(fields: Mapping[str, Any]) -> Any:
    return fields.get("rope_scaling") or fields.get("rope_parameters") or {}


def rope_settings(fields: Mapping[str, Any], types: Mapping[str, str], model: str) -> dict[str, Any]:
    """Merge the two spellings: `rope_theta` beside `rope_scaling`, and all in `rope_parameters`."""
    given = rope_section(fields)
    if not isinstance(given, dict):
        raise SetupError(f"The RoPE settings in the config.json of {model} should be a JSON object.")
    if any(isinstance(value, dict) for value in given.values()):
        raise SetupError(f"{model} has RoPE settings for each type of layer, which is not supported.")
    rope: dict[str, Any] = {
        name: fields[name] for name in ("rope_theta", "partial_rotary_factor") if name in fields
    }
    rope |= {name: value for name, value in given.items() if value is not None}
    if given.get("truncate", True) is None:  # as in transformers
        rope["truncate"] = False
    theta, newer = rope.get("rope_theta", RopeConfig().rope_theta), fields.get("rope_parameters")
    if isinstance(newer, dict) and (newer.get("rope_theta") or theta) != theta:
        raise SetupError(
            f"In the config.json of {model}, rope_scaling replaces all of rope_parameters, and so its "
            f"rope_theta of {newer['rope_theta']}. Move the fields of rope_scaling into rope_parameters."
        )
    kind = str(rope.get("rope_type", rope.get("type", "default")))
    if kind not in types:
        raise SetupError(
            f"{model} uses the RoPE type {kind}, which is not supported. Supported: {', '.join(types)}."
        )
    kind = rope["rope_type"] = types[kind]
    if kind not in ("default", "longrope") and "factor" not in rope:
        raise SetupError(f"The config.json of {model} gives no factor for its RoPE type, {kind}.")
    if kind in ("llama3", "yarn", "longrope"):
        original = "original_max_position_embeddings"
        rope[original] = fields.get(original, rope.get(original, fields.get("max_position_embeddings", 2048)))
    return rope
