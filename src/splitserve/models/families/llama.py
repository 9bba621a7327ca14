"""Llama 2 and 3: RMSNorm, rotary grouped-query attention and SwiGLU."""

from splitserve.models.families.family import Family, Fields, Parts


def _settings(fields: Fields) -> Fields:
    bias = fields.get("attention_bias")
    return {"qkv_bias": bias, "output_bias": bias, "mlp_bias": fields.get("mlp_bias")}


LLAMA = Family(
    architecture="LlamaForCausalLM",
    parts=Parts(
        embedding="model.embed_tokens",
        final_norm="model.norm",
        layer="model.layers",
        attention_norm="input_layernorm",
        qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        attention_output="self_attn.o_proj",
        mlp_norm="post_attention_layernorm",
        mlp_input=("mlp.gate_proj", "mlp.up_proj"),
        mlp_output="mlp.down_proj",
    ),
    choices={"hidden_act": ("silu", "swish")},
    settings=_settings,
    spellings={"norm_eps": "rms_norm_eps"},
    buffers=("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached"),
)
