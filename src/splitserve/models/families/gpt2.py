"""GPT-2: LayerNorm, learned positions, GELU, and a bias on every product but the head."""

from splitserve.models.families.family import Family, Parts

GPT2 = Family(
    architecture="GPT2LMHeadModel",
    parts=Parts(
        embedding="transformer.wte",
        positions="transformer.wpe",
        final_norm="transformer.ln_f",
        layer="transformer.h",
        attention_norm="ln_1",
        qkv=("attn.c_attn",),
        attention_output="attn.c_proj",
        mlp_norm="ln_2",
        mlp_input=("mlp.c_fc",),
        mlp_output="mlp.c_proj",
    ),
    choices={
        "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),  # one formula
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
        "add_cross_attention": (False,),
    },
    settings=lambda _: {"qkv_bias": True, "output_bias": True, "mlp_bias": True},
    defaults={"n_positions": 1024, "layer_norm_epsilon": 1e-5, "tie_word_embeddings": True},
    spellings={
        "hidden_size": "n_embd",
        "intermediate_size": "n_inner",
        "num_hidden_layers": "n_layer",
        "num_attention_heads": "n_head",
        "max_position_embeddings": "n_positions",
        "norm_eps": "layer_norm_epsilon",
    },
    layer_norm=True,
    transposed=True,
    optional_prefix="transformer.",
    buffers=("attn.bias", "attn.masked_bias"),  # the causal mask
)
