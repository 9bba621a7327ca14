"""The requests of a benchmark: their lengths, prompts and times of arrival."""

import math
import random
from itertools import accumulate
from typing import NamedTuple

from tokenizers import Tokenizer

from splitserve.tuning.options import BenchOptions
from splitserve.tuning.prompts import PromptMaker
from splitserve.tuning.records import Request

_WARM_UP_OUTPUT_TOKENS = 16


class Workload(NamedTuple):
    warm_up: list[Request]
    timed: list[Request]


def arrival_times(count: int, rate: float, burstiness: float, rng: random.Random) -> list[float]:
    """Gaps are gamma-distributed with shape `burstiness`, and scaled so that their mean is just 1 / rate."""
    if math.isinf(rate):
        return [0.0] * count
    gaps = [1.0 if math.isinf(burstiness) else rng.gammavariate(burstiness, 1) for _ in range(count - 1)]
    total = sum(gaps)
    scale = len(gaps) / rate / total if total else 0.0
    return [time * scale for time in accumulate(gaps, initial=0.0)]


def random_workload(options: BenchOptions, tokenizer: Tokenizer) -> Workload:
    seed = options.seed or 0
    lengths = random.Random(f"lengths {seed}")
    # Unseeded prompts differ from run to run, so that a second run does not time the first one's cache.
    maker = PromptMaker(tokenizer, random.Random(options.seed), options.random_prefix_len)
    make = maker.text if options.chat or options.text_prompts else maker.ids

    def vary(length: int) -> int:
        spread = int(length * options.random_range_ratio)
        return lengths.randint(length - spread, length + spread)

    def request(tokens: int, output_tokens: int, arrival: float = 0.0) -> Request:
        return Request(make(tokens), options.random_prefix_len + tokens, output_tokens, arrival)

    times = arrival_times(
        options.requests, options.request_rate, options.burstiness, random.Random(f"arrivals {seed}")
    )
    timed = [request(vary(options.random_input_len), vary(options.random_output_len), at) for at in times]
    brief = min(options.random_output_len, _WARM_UP_OUTPUT_TOKENS)
    return Workload([request(options.random_input_len, brief) for _ in range(options.num_warmups)], timed)
