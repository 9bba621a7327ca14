"""Phi-3 and Phi-4: Llama with fused projections and no biases. RoPE may be long, and on part of each head."""

from dataclasses import replace

from splitserve.models.families.llama import Llama
from splitserve.models.layers.attention import Attention
from splitserve.models.layers.mlp import MLP


class Phi3(Llama):
    architecture = "Phi3ForCausalLM"
    ported_code = "modeling_phi3.Phi3ForCausalLM"
    defaults = {
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    }
    rope_types = {"default": "default", "longrope": "longrope", "su": "longrope", "yarn": "longrope"}
    partial_rotary = True
    own_fields = {"sliding_window": "sliding_window"}

    def attention(self, name: str, window: int | None) -> Attention:
        return replace(super().attention(name, window), qkv_modules=f"{name}.qkv_proj")

    def mlp(self, name: str) -> MLP:
        return replace(super().mlp(name), up_modules=f"{name}.gate_up_proj")
