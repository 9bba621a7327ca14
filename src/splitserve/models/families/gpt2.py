"""GPT-2: LayerNorm, learned positions, GELU, and a bias on every product but the head."""

from typing import Any

from splitserve.models.config import Fields, ModelConfig, as_size
from splitserve.models.description import Layer, ModelDescription
from splitserve.models.layers.attention import Attention
from splitserve.models.layers.embedding import Embedding, Head
from splitserve.models.layers.linear import Parameter
from splitserve.models.layers.mlp import MLP
from splitserve.models.layers.norm import LayerNorm


class GPT2(ModelConfig):
    architecture = "GPT2LMHeadModel"
    choices = {
        "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),  # one formula
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
        "add_cross_attention": (False,),
    }
    defaults = {"n_positions": 1024, "layer_norm_epsilon": 1e-5, "tie_word_embeddings": True}
    spellings = {
        "hidden_size": "n_embd",
        "intermediate_size": "n_inner",
        "num_hidden_layers": "n_layer",
        "num_attention_heads": "n_head",
        "max_position_embeddings": "n_positions",
        "norm_eps": "layer_norm_epsilon",
    }
    rope_types = {}
    transposed = ("c_attn.weight", "c_proj.weight", "c_fc.weight")
    optional_prefix = "transformer."
    buffers = ("attn.bias", "attn.masked_bias")  # the causal mask

    @classmethod
    def own_settings(cls, fields: Fields) -> dict[str, Any]:
        inner = fields.get("intermediate_size", 4 * (as_size(fields.get("hidden_size")) or 0))
        return {"intermediate_size": inner, "qkv_bias": True, "output_bias": True, "mlp_bias": True}

    def describe(self) -> ModelDescription:
        positions = Parameter("transformer.wpe.weight", (self.max_position_embeddings, self.hidden_size))
        embedding = Embedding("transformer.wte", self.vocab_size, self.hidden_size, positions)
        layers = tuple(self._layer(f"transformer.h.{index}") for index in range(self.num_hidden_layers))
        norm = LayerNorm("transformer.ln_f", self.hidden_size, self.norm_eps)
        return ModelDescription(embedding, layers, Head(norm, self.lm_head(embedding)))

    def _layer(self, name: str) -> Layer:
        hidden, qkv, output = self.hidden_size, f"{name}.attn.c_attn", f"{name}.attn.c_proj"
        heads = self.num_attention_heads, self.num_key_value_heads, self.head_dim
        return Layer(
            LayerNorm(f"{name}.ln_1", hidden, self.norm_eps),
            Attention(qkv, output, hidden, *heads, qkv_bias=True, output_bias=True),
            LayerNorm(f"{name}.ln_2", hidden, self.norm_eps),
            MLP(f"{name}.mlp.c_fc", f"{name}.mlp.c_proj", hidden, self.intermediate_size, "gelu", bias=True),
        )
