"""The workloads and the limits under which placements are compared, for real and in simulation."""

import random
from typing import NamedTuple

from splitserve.coordinator.options import ClusterOptions
from splitserve.core.cost_model import CostModel, Work, pairs_of
from splitserve.simulation.virtual.cluster import Arrival

LIMITS = {"slo_ttft_ms": 3000, "slo_tpot_ms": 100, "slo_itl_ms": 250}
SLO = ClusterOptions(**LIMITS).slo
ONE_CORE = CostModel(step_s=0.0135, token_s=0.0025, pair_s=1.4e-6, sequence_s=0.0007, read_s=1.1e-6)
"""SmolLM2-135M on a core of a Zen 3 EPYC. It sets the rates that are offered."""


class Mix(NamedTuple):
    prompt: tuple[int, int]
    output: tuple[int, int]

    def capacity(self, cost: CostModel) -> float:
        """Requests a second that one node's arithmetic allows."""
        prompt, output = sum(self.prompt) // 2, sum(self.output) // 2
        batch = Work.decoding(16, 16 * (prompt + output / 2))
        return 1 / (cost.prefill_seconds(prompt, pairs_of(0, prompt)) + output * cost.seconds(batch) / 16)


PROMPT_HEAVY, OUTPUT_HEAVY = Mix((300, 500), (8, 24)), Mix((30, 70), (60, 140))
CHAT = Mix((175, 300), (32, 96))
WORKLOADS = {
    "prompt-heavy": [PROMPT_HEAVY],
    "output-heavy": [OUTPUT_HEAVY],
    "shifting": [PROMPT_HEAVY, OUTPUT_HEAVY] * 2,
}


def arrivals(phases: list[Mix], cores: float, seconds: float, seed: int = 0) -> list[Arrival]:
    """Poisson, at that many cores' capacity. The phases share the time equally. Prompts never repeat."""
    shape, found = random.Random(seed), []
    for index, mix in enumerate(phases):
        rate = cores * mix.capacity(ONE_CORE)
        at_s, end_s = (seconds * edge / len(phases) for edge in (index, index + 1))
        while (at_s := at_s + shape.expovariate(rate)) < end_s:
            prompt = random.choices(range(3, 256), k=shape.randint(*mix.prompt))
            found.append(Arrival.of(at_s, prompt, shape.randint(*mix.output)))
    return found
