"""A random Llama of 1.6 million weights, with a tokenizer of one token a byte."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from splitserve.kernels.formats.unquantized import Unquantized
from splitserve.models.families import read_config


def write_tiny_model(folder: Path) -> Path:
    folder.mkdir()
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": 256,
        "hidden_size": 192,
        "intermediate_size": 512,
        "num_hidden_layers": 4,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": False,
    }
    (folder / "config.json").write_text(json.dumps(config))
    specs = read_config(folder / "config.json", folder.name).describe().tensors(Unquantized)
    noise = np.random.default_rng(0)
    # The usual small weights make attention uniform and negligible, which would hide wrong KV.
    weights = {
        name: noise.normal(0, 1.5 / shape[1] ** 0.5, shape) if len(shape) == 2 else np.ones(shape)
        for name, (shape, *_) in specs.items()
    }
    save_file({name: w.astype(np.float16) for name, w in weights.items()}, folder / "model.safetensors")

    symbols = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder
