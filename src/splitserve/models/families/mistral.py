"""Mistral: Llama with no biases, whose attention may see only a sliding window."""

from dataclasses import replace

from splitserve.models.families.llama import LLAMA

MISTRAL = replace(
    LLAMA,
    architecture="MistralForCausalLM",
    settings=lambda fields: {name: fields.get(name) for name in ("sliding_window", "layer_types")},
    defaults={"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096},
)
