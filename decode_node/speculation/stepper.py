"""Runs a speculator's rounds, and learns what their two parts cost."""

from collections.abc import Callable

from splitserve.core.cost_model import Work
from splitserve.core.step import BlockCopy, Chunk, Verifier
from splitserve.core.stepping import Complete
from splitserve.decode_node.speculation.speculator import Speculator, Timing

_LEARNING = 0.15
_FORGETTING = 0.002
"""For each step without guesses. A drafter that was timed on a busy machine is tried again in the end."""


class SpeculativeStepper:
    """A `Stepper`. A draft needs the last token on the host, so its steps never overlap."""

    in_flight = False

    def __init__(
        self, speculator: Speculator, runner: Verifier, timing: Timing, clock: Callable[[], float]
    ) -> None:
        self._speculator = speculator
        self._runner = runner
        self._timing = timing
        self._clock = clock
        self._first_share = speculator.pass_share

    def advance(self, chunks: list[Chunk], complete: Complete) -> None:
        if not chunks:
            return
        speculator, runner, began = self._speculator, self._runner, self._clock()
        step = speculator.begin(chunks)
        drafted = self._clock()
        speculator.finish(step, runner.run_ahead(chunks, step.guesses), runner.sample_guesses, complete)
        self._timing.observe(chunks + step.guesses, self._clock() - drafted)
        if step.passes and speculator.pass_share:
            expected_s = step.passes * speculator.pass_share * self._timing.cost.seconds(Work.of(chunks))
            speculator.pass_share *= min(max((drafted - began) / expected_s, 0.5), 2) ** _LEARNING
        else:
            speculator.pass_share += _FORGETTING * (self._first_share - speculator.pass_share)

    def copy_blocks(self, copies: list[BlockCopy]) -> None:
        self._runner.copy_blocks(copies)
