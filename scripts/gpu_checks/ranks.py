"""A node of two ranks, over NCCL, must give the log-probabilities that one card finds for its tokens."""

from functools import partial
from itertools import chain
from typing import Any

import torch

from scripts.gpu_checks.engine import engine_options, finish, open_engine
from scripts.gpu_checks.setting import Setting
from scripts.measure.running import fresh_prompt
from splitserve.core.request import Request
from splitserve.core.sampling_params import SamplingParams

_LAYOUTS: dict[str, dict[str, Any]] = {
    "tensor 2": {"tensor_parallel_size": 2},
    "tensor 2, sequence": {"tensor_parallel_size": 2, "enable_sequence_parallel": True},
    "pipeline 2": {"pipeline_parallel_size": 2},
}


def run(setting: Setting) -> dict[str, Any]:
    if not setting.smoke and torch.cuda.device_count() < 2:
        return {"skipped": "needs two cards"}
    length, tokens, blocks, tolerance = setting.pick((1024, 64, 512, 0.15), (32, 3, 16, 0.01))
    prompt = fresh_prompt(length)
    params = SamplingParams(temperature=0, max_tokens=tokens, logprobs=0, prompt_logprobs=0, ignore_eos=True)
    figures: dict[str, Any] = {}
    small = {"num_gpu_blocks_override": blocks, "max_num_seqs": 4, "max_num_batched_tokens": length}
    with setting.model_folder(num_hidden_layers=setting.pick(4, 2)) as folder:
        options = partial(engine_options, setting, folder, async_scheduling=False, **small)
        for name, sizes in _LAYOUTS.items():
            with open_engine(options(**sizes)) as divided:
                divided.add(prompt, params)
                steps = finish(divided)
            output = list(chain(*steps.values()))
            with open_engine(options()) as whole:
                whole.submit(Request([*prompt, *(token.id for token in output)], params).for_scoring())
                scores = list(chain(*finish(whole).values()))[-tokens:]
            setting.free_memory()
            error = max(abs(a.logprob - b.logprob) for a, b in zip(output, scores, strict=True))
            figures[f"{name}, largest error of a log-probability"] = error
            figures[f"{name}, decode step, ms"] = 1e3 * (max(steps) - min(steps)) / (tokens - 1)
            if not error <= tolerance:
                figures["failed"] = f"{name} is off by more than {tolerance}"
    return figures
