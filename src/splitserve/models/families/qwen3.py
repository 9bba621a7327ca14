"""Qwen3: Qwen2 with an RMSNorm of each query head and key head, and with biases only if it says so."""

from dataclasses import replace

from splitserve.models.families.family import Fields
from splitserve.models.families.qwen2 import QWEN2, window_settings


def _settings(fields: Fields) -> Fields:
    bias = fields.get("attention_bias")
    return {"qkv_bias": bias, "output_bias": bias, **window_settings(fields)}


QWEN3 = replace(
    QWEN2,
    architecture="Qwen3ForCausalLM",
    parts=replace(QWEN2.parts, head_norms=("self_attn.q_norm", "self_attn.k_norm")),
    settings=_settings,
    defaults={**QWEN2.defaults, "head_dim": 128},
)
