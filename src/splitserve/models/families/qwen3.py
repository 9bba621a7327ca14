"""Qwen3: Qwen2 with an RMSNorm of each query head and key head, and with biases only if it says so."""

from dataclasses import replace
from typing import Any

from splitserve.models.config import Fields
from splitserve.models.families.qwen2 import Qwen2
from splitserve.models.layers.attention import Attention
from splitserve.models.layers.norm import RMSNorm


class Qwen3(Qwen2):
    architecture = "Qwen3ForCausalLM"
    defaults = {**Qwen2.defaults, "head_dim": 128}

    @classmethod
    def own_settings(cls, fields: Fields) -> dict[str, Any]:
        bias = fields.get("attention_bias")
        return super().own_settings(fields) | {"qkv_bias": bias, "output_bias": bias}

    def attention(self, name: str, window: int | None) -> Attention:
        query, key = (
            RMSNorm(f"{name}.{norm}", self.head_dim, self.norm_eps) for norm in ("q_norm", "k_norm")
        )
        return replace(super().attention(name, window), qk_norms=(query, key))
