#!/usr/bin/env python3
"""Measure the perplexity of int8 weights against that of the checkpoint's own, through the engine's kernels.

The text is Python's built-in help, `pydoc_data.topics`, in windows spread evenly over it. It fails if int8
is more than 1% worse.
"""

import argparse
import math
import platform
import sys
from pydoc_data.topics import topics

from tokenizers import Tokenizer

from splitserve import LLM, SamplingParams
from splitserve.models.checkpoint.checkpoint import Checkpoint
from splitserve.options import DEFAULT_MODEL, EngineOptions

TOLERANCE = 0.01


def cut_windows(checkpoint: Checkpoint, count: int, length: int) -> list[list[int]]:
    tokenizer = Tokenizer.from_file(str(checkpoint.tokenizer_folder / "tokenizer.json"))
    ids = tokenizer.encode("\n".join(topics[name] for name in sorted(topics))).ids
    if count * length > len(ids):
        raise SystemExit(f"The text has only {len(ids)} tokens. Ask for fewer or shorter windows.")
    return [ids[index * (len(ids) // count) :][:length] for index in range(count)]


def perplexity(model: str, windows: list[list[int]], quantization: str | None) -> float:
    """Of every token but the first of each window."""
    with LLM(model, device="cpu", quantization=quantization) as llm:
        answers = llm.generate(windows, SamplingParams(max_tokens=1, prompt_logprobs=0), use_tqdm=False)
    logprobs = [
        scores[token].logprob
        for window, answer in zip(windows, answers, strict=True)
        for token, scores in zip(window, answer.prompt_logprobs or (), strict=True)
        if scores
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

    checkpoint = Checkpoint.open(EngineOptions(model=settings.model, device="cpu"))
    windows = cut_windows(checkpoint, settings.windows, settings.length)
    stored, int8 = (perplexity(settings.model, windows, quantization) for quantization in (None, "int8"))
    print(
        f"{settings.model}, {settings.windows} windows of {settings.length} tokens of Python "
        f"{platform.python_version()}'s help: {checkpoint.stored_dtype} {stored:.4f}, int8 {int8:.4f} "
        f"({int8 / stored - 1:+.2%})"
    )
    return 0 if int8 <= stored * (1 + TOLERANCE) else 1


if __name__ == "__main__":
    sys.exit(main())
