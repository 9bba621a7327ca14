"""Whole steps of the real engine, scheduler included, on Llama-3.1-8B's shapes with random weights."""

import contextlib
import itertools
import random
import statistics
import time
from typing import Any

from scripts.gpu_checks.setting import Setting
from splitserve.core.sampling_params import SamplingParams
from splitserve.core.sequence import Token
from splitserve.engine.offline_engine import OfflineEngine
from splitserve.models.checkpoint.checkpoint import Checkpoint
from splitserve.options import EngineOptions


def engine_options(setting: Setting, folder: str, **more: Any) -> EngineOptions:
    usual = {"load_format": "dummy", "kernels": "triton", "async_scheduling": True}
    return EngineOptions(model=folder, device=str(setting.device), dtype=setting.dtype_name, **usual | more)


def open_engine(options: EngineOptions) -> contextlib.closing[OfflineEngine]:
    return contextlib.closing(OfflineEngine(Checkpoint.open(options), options, print))


def finish(engine: OfflineEngine) -> dict[float, list[Token]]:
    """The tokens of each step that gave any, by when it ended, in seconds from the start."""
    started, steps = time.perf_counter(), {}
    while engine.busy:
        if tokens := [token for _, token in engine.step()]:
            steps[time.perf_counter() - started] = tokens
    return steps


def run(setting: Setting) -> dict[str, Any]:
    sequences, length, tokens = setting.pick((64, 4096, 128), (2, 32, 4))
    _, flop_per_s = setting.bytes_per_s, setting.flop_per_s  # both before the pool takes the memory
    setting.free_memory()
    table_bytes = setting.config["vocab_size"] * setting.config["hidden_size"] * setting.dtype.itemsize
    limits = {"max_num_seqs": sequences, "max_num_batched_tokens": length}
    with setting.model_folder() as folder, open_engine(engine_options(setting, folder, **limits)) as engine:
        prefill_s = min(_generate(engine, 1, length, 1)[0] for _ in range(setting.pick(4, 1)))
        alone_s = _step_seconds(_generate(engine, 1, length // 32, tokens))
        batch_s = _step_seconds(_generate(engine, sequences, length // 8, tokens))
        read_bytes = engine.runner.weight_bytes - table_bytes  # a step reads one row of the embedding
    flop = length * 2 * (read_bytes - table_bytes) / setting.dtype.itemsize  # the head runs for one row
    return {
        f"prefill of {length} tokens, tokens/s": length / prefill_s,
        "prefill's weight products, share of the product ceiling": flop / prefill_s / flop_per_s,
        **setting.step_figures(sequences, batch_s, alone_s, read_bytes),
    }


def _generate(engine: OfflineEngine, sequences: int, prompt_tokens: int, tokens: int) -> list[float]:
    """When each step ended that gave every sequence a token."""
    for seed in range(sequences):
        engine.add(random.choices(range(256), k=prompt_tokens), SamplingParams(seed=seed, max_tokens=tokens))
    return [at for at, given in finish(engine).items() if len(given) == sequences]


def _step_seconds(times: list[float]) -> float:
    return statistics.median(later - earlier for earlier, later in itertools.pairwise(times))
