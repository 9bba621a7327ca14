"""A random Llama of 1.6 million weights, with a tokenizer of one token a byte."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

_VOCABULARY, _HIDDEN, _INNER, _LAYERS, _HEADS, _KV_HEADS = 256, 192, 512, 4, 6, 2


def write_tiny_model(folder: Path) -> Path:
    folder.mkdir()
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": _VOCABULARY,
        "hidden_size": _HIDDEN,
        "intermediate_size": _INNER,
        "num_hidden_layers": _LAYERS,
        "num_attention_heads": _HEADS,
        "num_key_value_heads": _KV_HEADS,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": False,
    }
    (folder / "config.json").write_text(json.dumps(config))
    noise = np.random.default_rng(0)
    # The usual small weights make attention uniform and negligible, which would hide wrong KV.
    weights = {
        name: noise.normal(0, 1.5 / shape[1] ** 0.5, shape) if len(shape) == 2 else np.ones(shape)
        for name, shape in _shapes().items()
    }
    save_file({f"{n}.weight": w.astype(np.float16) for n, w in weights.items()}, folder / "model.safetensors")

    symbols = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def _shapes() -> dict[str, tuple[int, ...]]:
    kv = _HIDDEN // _HEADS * _KV_HEADS
    layer = {
        "input_layernorm": (_HIDDEN,),
        "self_attn.q_proj": (_HIDDEN, _HIDDEN),
        "self_attn.k_proj": (kv, _HIDDEN),
        "self_attn.v_proj": (kv, _HIDDEN),
        "self_attn.o_proj": (_HIDDEN, _HIDDEN),
        "post_attention_layernorm": (_HIDDEN,),
        "mlp.gate_proj": (_INNER, _HIDDEN),
        "mlp.up_proj": (_INNER, _HIDDEN),
        "mlp.down_proj": (_HIDDEN, _INNER),
    }
    return {
        "model.embed_tokens": (_VOCABULARY, _HIDDEN),
        **{f"model.layers.{i}.{name}": shape for i in range(_LAYERS) for name, shape in layer.items()},
        "model.norm": (_HIDDEN,),
        "lm_head": (_VOCABULARY, _HIDDEN),
    }
