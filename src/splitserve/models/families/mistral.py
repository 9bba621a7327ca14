"""Mistral: Llama with no biases, whose attention may see only a sliding window."""

from splitserve.models.families.llama import Llama


class Mistral(Llama):
    architecture = "MistralForCausalLM"
    defaults = {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096}
    own_fields = {"sliding_window": "sliding_window", "layer_types": "layer_types"}
