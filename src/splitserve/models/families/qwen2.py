"""Qwen2 and 2.5: Llama with a bias on queries, keys and values. Some layers may have a sliding window."""

from dataclasses import replace

from splitserve.models.families.family import Fields
from splitserve.models.families.llama import LLAMA


def window_settings(fields: Fields) -> Fields:
    window = fields.get("sliding_window") if fields.get("use_sliding_window") else None
    layers = {name: fields.get(name) for name in ("layer_types", "max_window_layers")}
    return {"sliding_window": window, **layers}


QWEN2 = replace(
    LLAMA,
    architecture="Qwen2ForCausalLM",
    settings=lambda fields: {"qkv_bias": True, **window_settings(fields)},
    defaults={
        "num_key_value_heads": 32,
        "max_position_embeddings": 32768,
        "sliding_window": 4096,
        "max_window_layers": 28,
    },
)
