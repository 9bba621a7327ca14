"""Whole steps of the real engine, scheduler included, on Llama-3.1-8B's shapes with random weights."""

import contextlib
import itertools
import random
import statistics
import tempfile
import time
from typing import Any

from scripts.gpu_checks.setting import STEP_OVER_FLOOR, Setting
from splitserve.core.sampling_params import SamplingParams
from splitserve.engine.offline_engine import OfflineEngine
from splitserve.models.checkpoint.checkpoint import Checkpoint
from splitserve.options import EngineOptions


def engine_options(setting: Setting, folder: str, **more: Any) -> EngineOptions:
    return EngineOptions(
        model=folder,
        load_format="dummy",
        kernels="triton",
        device=str(setting.device),
        dtype=setting.dtype_name,
        **{"async_scheduling": True} | more,
    )


def run(setting: Setting) -> dict[str, Any]:
    sequences, length, tokens = setting.pick((64, 4096, 128), (2, 32, 4))
    bytes_per_s, flop_per_s = setting.bytes_per_s, setting.flop_per_s  # before the pool takes the memory
    setting.free_memory()
    with tempfile.TemporaryDirectory() as folder:
        config = setting.write_config(folder)
        options = engine_options(setting, folder, max_num_seqs=sequences, max_num_batched_tokens=length)
        with contextlib.closing(OfflineEngine(Checkpoint.open(options), options, print)) as engine:
            prefill_s = min(_generate(engine, 1, length, 1)[0] for _ in range(setting.pick(4, 1)))
            alone_s = _step_seconds(_generate(engine, 1, length // 32, tokens))
            batch_s = _step_seconds(_generate(engine, sequences, length // 8, tokens))
            table_bytes = config["vocab_size"] * config["hidden_size"] * setting.dtype.itemsize
            read_bytes = engine.runner.weight_bytes - table_bytes  # a step reads one row of the embedding
    over_floor = alone_s / (read_bytes / bytes_per_s)
    flop_per_token = 2 * (read_bytes - table_bytes) / setting.dtype.itemsize  # the head runs for one row
    return {
        f"prefill of {length} tokens, tokens/s": length / prefill_s,
        "prefill's weight products, share of the product ceiling": length
        * flop_per_token
        / prefill_s
        / flop_per_s,
        f"decode step, {sequences} sequences, ms": 1e3 * batch_s,
        "decode step, 1 sequence, ms": 1e3 * alone_s,
        "that step over the time to read the weights": over_floor,
        f"target of {STEP_OVER_FLOOR}": setting.verdict(over_floor <= STEP_OVER_FLOOR),
    }


def _generate(engine: OfflineEngine, sequences: int, prompt_tokens: int, tokens: int) -> list[float]:
    """When each step ended that gave every sequence a token, in seconds from the start."""
    for seed in range(sequences):
        engine.add(random.choices(range(256), k=prompt_tokens), SamplingParams(seed=seed, max_tokens=tokens))
    started, times = time.perf_counter(), []
    while engine.busy:
        if len(engine.step()) == sequences:
            times.append(time.perf_counter() - started)
    return times


def _step_seconds(times: list[float]) -> float:
    return statistics.median(later - earlier for earlier, later in itertools.pairwise(times))
