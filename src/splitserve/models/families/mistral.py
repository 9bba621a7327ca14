"""Mistral: Llama with no biases, whose attention may see only a sliding window."""

from typing import Any

from splitserve.models.config import Fields
from splitserve.models.families.llama import Llama


class Mistral(Llama):
    architecture = "MistralForCausalLM"
    defaults = {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096}

    @classmethod
    def own_settings(cls, fields: Fields) -> dict[str, Any]:
        return {name: fields.get(name) for name in ("sliding_window", "layer_types")}
