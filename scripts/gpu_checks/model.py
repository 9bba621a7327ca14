"""The forward pass alone on Llama-3.1-8B's shapes: the device's time, with no engine around it."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from scripts.gpu_checks.paged import paged_step
from scripts.gpu_checks.setting import STEP_OVER_FLOOR, Setting
from splitserve.kernels.gpu.backend import TritonKernels
from splitserve.kernels.interface import Heads, Matrix
from splitserve.models.decoder import Decoder
from splitserve.models.families.llama import LLAMA
from splitserve.models.layers import Workspace


class _RandomWeights:
    def __init__(self, config: Any, heads: Heads, kernels: TritonKernels) -> None:
        hidden, inner = config.hidden_size, config.intermediate_size
        self._kernels, self._hidden = kernels, hidden
        self._shapes = {
            "embed_tokens": (config.vocab_size, hidden),
            "q_proj": (heads.qkv_width, hidden),
            "o_proj": (hidden, heads.query_width),
            "gate_proj": (2 * inner, hidden),
            "down_proj": (hidden, inner),
            "lm_head": (config.vocab_size, hidden),
        }
        self.read_bytes = 0
        """What a step reads: all but the embedding."""

    def floats(self, name: str) -> Tensor:
        return torch.ones(self._hidden, device=self._kernels.device)

    def matrix(self, *names: str, gated: bool = False) -> Matrix:
        kind = names[0].rpartition(".")[2]
        outputs, inputs = self._shapes[kind]
        weight = self._kernels.buffer(outputs, inputs).normal_(std=inputs**-0.5)
        self.read_bytes += 0 if kind == "embed_tokens" else weight.nbytes
        return self._kernels.pack(weight, gated=gated)


def run(setting: Setting) -> dict[str, Any]:
    sequences, length = setting.pick((64, 4096), (2, 32))
    config: Any = SimpleNamespace(**setting.config(), family=LLAMA, norm_eps=1e-5, window=lambda _: None)
    head_dim = config.hidden_size // config.num_attention_heads
    heads = Heads(config.num_attention_heads, config.num_key_value_heads, head_dim, 16)
    kernels = TritonKernels(setting.device, setting.dtype)
    weights = _RandomWeights(config, heads, kernels)
    model = Decoder(config, weights)
    rotations = torch.rand(length, head_dim, device=setting.device)

    def seconds(spans: list[tuple[int, int]]) -> float:
        batch, shape, blocks = paged_step(spans, heads.block_size, setting.device)
        work = Workspace(kernels, config, heads, batch, rotations)
        block = (config.num_hidden_layers, heads.kv_heads, kernels.head_elements(heads))
        pool = work.qkv.new_empty(blocks, *block).normal_()
        replay = kernels.capture(lambda: model.forward(work, pool), batch)
        return setting.seconds(lambda: replay(shape))

    alone_s = seconds([(length // 32, length // 32 + 1)])
    over_floor = alone_s / (weights.read_bytes / setting.bytes_per_s)
    return {
        f"prefill of {length} tokens, tokens/s": length / seconds([(0, length)]),
        f"decode step, {sequences} sequences, ms": 1e3
        * seconds([(length // 8, length // 8 + 1)] * sequences),
        "decode step, 1 sequence, ms": 1e3 * alone_s,
        "that step over the time to read the weights": over_floor,
        f"target of {STEP_OVER_FLOOR}": setting.verdict(over_floor <= STEP_OVER_FLOOR),
    }
