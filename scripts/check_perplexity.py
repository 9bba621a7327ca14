#!/usr/bin/env python3
"""Measure the perplexity of int8 weights against that of the checkpoint's own, through the engine's kernels.

The text is Python's built-in help, `pydoc_data.topics`, in windows spread evenly over it. It fails if int8
is more than 1% worse.
"""

import argparse
import contextlib
import math
import mmap
import platform
import sys
from pydoc_data.topics import topics

from tokenizers import Tokenizer

from splitserve.core.sampling_params import SamplingParams
from splitserve.core.sequence import Sequence
from splitserve.core.step import Chunk
from splitserve.engine.loader import load_runner
from splitserve.engine.runner import ModelRunner
from splitserve.models.checkpoint.checkpoint import Checkpoint
from splitserve.options import DEFAULT_MODEL, EngineOptions

TOLERANCE = 0.01
_CERTAIN = 1e9  # a logit_bias that forces a token, and leaves its log-probability as it was


def cut_windows(checkpoint: Checkpoint, count: int, length: int) -> list[list[int]]:
    tokenizer = Tokenizer.from_file(str(checkpoint.tokenizer_folder / "tokenizer.json"))
    ids = tokenizer.encode("\n".join(topics[name] for name in sorted(topics))).ids
    if count * length > len(ids):
        raise SystemExit(f"The text has only {len(ids)} tokens. Ask for fewer or shorter windows.")
    return [ids[index * (len(ids) // count) :][:length] for index in range(count)]


def score(runner: ModelRunner, window: list[int], blocks: list[int], step_rows: int) -> list[float]:
    """The log-probability of each token but the first. Each prefix is a one-token chunk, on shared blocks."""
    chunks = []
    for known in range(1, len(window)):
        params = SamplingParams(temperature=0, logprobs=0)
        params = params.model_copy(update={"logit_bias": {window[known]: _CERTAIN}})
        prefix = Sequence(known, known, params, window[:known], known, block_table=blocks)
        chunks.append(Chunk(prefix, known - 1, known))
    steps = (chunks[start : start + step_rows] for start in range(0, len(chunks), step_rows))
    tokens = [token for step in steps for token in runner.run(step)]
    if [token.id for token in tokens] != window[1:]:
        raise RuntimeError("the sampler did not follow the text")
    return [token.logprob for token in tokens if token.logprob is not None]


def perplexity(checkpoint: Checkpoint, options: EngineOptions, windows: list[list[int]]) -> float:
    blocks = list(range(len(windows[0]) // options.block_size + 1))
    with contextlib.closing(load_runner(checkpoint, options, lambda _: None)) as runner:
        runner.attach(memoryview(mmap.mmap(-1, len(blocks) * runner.block_bytes)))
        logprobs = [
            each for window in windows for each in score(runner, window, blocks, options.max_num_seqs)
        ]
    return math.exp(-math.fsum(logprobs) / len(logprobs))


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--windows", type=int, default=8)
    parser.add_argument("--length", type=int, default=512, help="tokens in a window")
    settings = parser.parse_args(arguments)
    if settings.windows < 1 or settings.length < 2:
        parser.error("--windows must be at least 1, and --length at least 2")

    options = EngineOptions(model=settings.model, device="cpu")
    checkpoint = Checkpoint.open(options)
    windows = cut_windows(checkpoint, settings.windows, settings.length)
    stored = perplexity(checkpoint, options, windows)
    int8 = perplexity(checkpoint, options.model_copy(update={"quantization": "int8"}), windows)
    print(
        f"{settings.model}, {settings.windows} windows of {settings.length} tokens of Python "
        f"{platform.python_version()}'s help: {checkpoint.stored_dtype} {stored:.4f}, int8 {int8:.4f} "
        f"({int8 / stored - 1:+.2%})"
    )
    return 0 if int8 <= stored * (1 + TOLERANCE) else 1


if __name__ == "__main__":
    sys.exit(main())
