"""Makes requests of what the API submits."""

import itertools
from collections.abc import Iterator

from coordinator.request import Request
from paged_engine.core.forking import stem_params
from paged_engine.core.sampling_params import SamplingParams
from paged_engine.core.scoring import scoring_params


class Intake:
    def __init__(self) -> None:
        self._ids: Iterator[int] = itertools.count()

    def generation(self, prompt: list[int], params: SamplingParams) -> list[Request]:
        """One request, or a stem with its choices. Choices of a one-token prompt have nothing to share."""
        if params.max_tokens is None or params.seed is None:
            raise ValueError("a request needs its max_tokens and its seed before it is queued")
        length, max_len = len(prompt), len(prompt) + params.max_tokens
        choices = [
            Request(next(self._ids), params, list(prompt), length, max_len, n) for n in range(params.n)
        ]
        if params.n == 1 or length == 1:
            return choices
        return [Request(next(self._ids), stem_params(params), prompt[:-1], length - 1, max_len, 0, choices)]

    def scoring(self, prompt: list[int], params: SamplingParams) -> Request:
        """Of a prompt of at least two tokens."""
        return Request(
            next(self._ids), scoring_params(params), prompt, len(prompt), len(prompt) + 1, scored=1
        )
