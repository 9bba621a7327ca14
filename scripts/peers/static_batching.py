"""The baseline with no server: transformers' `generate` on fixed batches."""

import time
from collections.abc import Sequence
from typing import Any

import torch
from transformers import AutoModelForCausalLM, GenerationConfig
from transformers.generation.streamers import BaseStreamer
from transformers.utils import logging

from splitserve.benchmark.records import Reply, Request


class _Clock(BaseStreamer):
    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: Any) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


class StaticBatching:
    """In float32, which torch multiplies faster than bfloat16 on CPUs without bfloat16 instructions."""

    def __init__(self, model: str, threads: int) -> None:
        logging.disable_progress_bar()
        torch.set_num_threads(threads)
        self._model: Any = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        # Greedy, and with no end-of-sequence id, so that every reply has its full length.
        self._model.generation_config = GenerationConfig(do_sample=False, pad_token_id=0)

    async def send(self, requests: Sequence[Request], at_once: int) -> list[Reply]:
        """The requests are all of one shape."""
        starts = range(0, len(requests), at_once)
        return [reply for start in starts for reply in self._generate(requests[start : start + at_once])]

    def _generate(self, batch: Sequence[Request]) -> list[Reply]:
        ids, tokens, clock = torch.tensor([r.prompt for r in batch]), batch[0].output_tokens, _Clock()
        sent = time.perf_counter()
        with torch.inference_mode():
            self._model.generate(
                ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, streamer=clock
            )
        arrivals = clock.times[1:]  # the first thing streamed is the prompt
        if len(arrivals) != tokens:
            raise RuntimeError(f"transformers wrote {len(arrivals)} of {tokens} tokens")
        return [Reply(sent, arrivals[-1], arrivals, ids.shape[1], tokens) for _ in batch]
