"""Qwen2 and 2.5: Llama with a bias on queries, keys and values. Some layers may have a sliding window."""

from typing import Any

from splitserve.models.config import Fields
from splitserve.models.families.llama import Llama


class Qwen2(Llama):
    architecture = "Qwen2ForCausalLM"
    defaults = {
        "num_key_value_heads": 32,
        "max_position_embeddings": 32768,
        "sliding_window": 4096,
        "max_window_layers": 28,
    }
    own_fields = {"layer_types": "layer_types", "max_window_layers": "max_window_layers"}

    @classmethod
    def own_settings(cls, fields: Fields) -> dict[str, Any]:
        window = fields.get("sliding_window") if fields.get("use_sliding_window") else None
        return {"qkv_bias": True, "sliding_window": window} | super().own_settings(fields)
