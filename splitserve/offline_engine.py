"""An engine stepped by its caller, in the caller's process."""

import itertools
from collections.abc import Callable

from paged_engine.checkpoint import Checkpoint
from paged_engine.core.sampling_params import SamplingParams
from paged_engine.core.sequence import Generated, Sequence, Token
from paged_engine.options import EngineOptions
from splitserve.engine import Engine


class OfflineEngine(Engine):
    def __init__(self, checkpoint: Checkpoint, options: EngineOptions, report: Callable[[str], None]) -> None:
        super().__init__(checkpoint, options, report)
        self._admissions = itertools.count()

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.sequences) or self.in_flight

    def add(self, prompt_ids: list[int], params: SamplingParams) -> Sequence:
        admission = next(self._admissions)
        sequence = Sequence(admission, admission, params, list(prompt_ids), len(prompt_ids))
        self.scheduler.add(sequence)
        return sequence

    def abort(self, sequence: Sequence) -> None:
        self.scheduler.remove(sequence)

    def step(self) -> list[tuple[Sequence, Token]]:
        generated: list[Generated] = []
        self.advance(
            self.scheduler.plan().chunks, lambda *step: generated.extend(self.scheduler.complete(*step))
        )
        return [(sequence, token) for sequence, token, _ in generated]
