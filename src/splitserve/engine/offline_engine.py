"""An engine stepped by its caller, in the caller's process."""

import itertools
from collections.abc import Callable

from splitserve.core.forking import fork, stem_params
from splitserve.core.sampling_params import SamplingParams
from splitserve.core.scoring import scoring_params
from splitserve.core.sequence import Generated, Sequence, Token
from splitserve.engine.engine import Engine
from splitserve.models.checkpoint.checkpoint import Checkpoint
from splitserve.options import EngineOptions


class OfflineEngine(Engine):
    def __init__(self, checkpoint: Checkpoint, options: EngineOptions, report: Callable[[str], None]) -> None:
        super().__init__(checkpoint, options, report)
        self._admissions = itertools.count()
        self._stems: dict[Sequence, list[Sequence]] = {}

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.sequences) or self.in_flight

    def add(self, prompt_ids: list[int], params: SamplingParams, choice: int = 0) -> Sequence:
        sequence = self._new(prompt_ids, params, choice)
        self.scheduler.add(sequence)
        return sequence

    def add_choices(self, prompt_ids: list[int], params: SamplingParams) -> list[Sequence]:
        if params.n == 1 or len(prompt_ids) == 1:
            return [self.add(prompt_ids, params, choice) for choice in range(params.n)]
        stem = self.add(prompt_ids[:-1], stem_params(params))
        stem.stem = True
        self._stems[stem] = [self._new(prompt_ids, params, choice) for choice in range(params.n)]
        return list(self._stems[stem])

    def score(self, prompt_ids: list[int], params: SamplingParams) -> Sequence:
        sequence = self.add(prompt_ids, scoring_params(params))
        sequence.scored = 1
        return sequence

    def abort(self, sequence: Sequence) -> None:
        self.scheduler.remove(sequence)
        for stem, choices in list(self._stems.items()):
            if sequence in choices:
                choices.remove(sequence)
            if not choices:
                del self._stems[stem]
                self.scheduler.remove(stem)

    def step(self) -> list[tuple[Sequence, Token]]:
        generated: list[Generated] = []
        for finished, sampled in self.run(self.scheduler.plan().chunks):
            generated += self.scheduler.record(finished, sampled)
        for stem in [sequence for sequence, _, _ in generated if sequence.stem]:
            self.copy_blocks(fork(self.scheduler, stem, self._stems.pop(stem)))
        return [(sequence, token) for sequence, token, _ in generated if not sequence.stem]

    def _new(self, prompt_ids: list[int], params: SamplingParams, choice: int) -> Sequence:
        admission = next(self._admissions)
        return Sequence(admission, admission, params, list(prompt_ids), len(prompt_ids), choice)
