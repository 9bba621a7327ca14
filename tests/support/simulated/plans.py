"""A model to plan for, and the way back from a plan to a simulation."""

import json

LLAMA_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 16384,
}


def folder(tmp_path, config):
    (tmp_path / "config.json").write_text(json.dumps(config))
    return str(tmp_path)


def settings_of(candidate):
    """The keywords with which `simulate` runs it."""
    names = ("prefill_nodes", "decode_nodes", "mixed_nodes", "placement", "max_num_batched_tokens")
    sizes = {
        f"{group['role']}_tensor_parallel_size".removeprefix("mixed_"): group["tensor_parallel_size"]
        for group in candidate["groups"]
    }
    return {name: candidate[name] for name in names} | sizes
