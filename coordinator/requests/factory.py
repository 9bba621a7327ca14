"""Makes requests of what the API submits."""

import itertools
from collections.abc import Iterator

from splitserve.coordinator.requests.request import Request
from splitserve.coordinator.requests.resumption import Resumption
from splitserve.core.forking import stem_params
from splitserve.core.sampling_params import SamplingParams
from splitserve.core.scoring import scoring_params


class RequestFactory:
    def __init__(self) -> None:
        self._ids: Iterator[int] = itertools.count()

    def generation(self, prompt: list[int], params: SamplingParams) -> list[Request]:
        """One request, or a stem with its choices."""
        return self._sharing([self._choice(prompt, params, n) for n in range(params.n)])

    def resumed(self, earlier: Resumption, now: float) -> tuple[list[Request], list[int]]:
        """The requests to place, and the id of each of the sequences."""
        if earlier.scoring:
            request = self.scoring(earlier.prompt, earlier.params)
            request.scored = 1 + len(earlier.sequences[0].output)
            return [request], [request.id]
        choices = [self._choice(earlier.prompt, earlier.params, each.choice) for each in earlier.sequences]
        for choice, progress in zip(choices, earlier.sequences, strict=True):
            if progress.output:
                choice.tokens = choice.tokens + progress.output
                choice.first_token_at = now - earlier.terms.waited_s + progress.ttft_s
                choice.last_token_at = now - progress.silent_s
        begun = [choice for choice in choices if choice.first_token_at is not None]
        others = [choice for choice in choices if choice.first_token_at is None]
        return begun + self._sharing(others), [choice.id for choice in choices]

    def scoring(self, prompt: list[int], params: SamplingParams) -> Request:
        """Of a prompt of at least two tokens."""
        return Request(
            next(self._ids), scoring_params(params), prompt, len(prompt), len(prompt) + 1, scored=1
        )

    def _choice(self, prompt: list[int], params: SamplingParams, choice: int) -> Request:
        if params.max_tokens is None or params.seed is None:
            raise ValueError("a request needs its max_tokens and its seed before it is queued")
        length = len(prompt)
        return Request(next(self._ids), params, prompt, length, length + params.max_tokens, choice)

    def _sharing(self, choices: list[Request]) -> list[Request]:
        """Choices of a one-token prompt have nothing to share."""
        if len(choices) < 2 or choices[0].prompt_len == 1:
            for choice in choices:
                choice.tokens = list(choice.tokens)
            return choices
        first = choices[0]
        params, stem = stem_params(first.params), first.tokens[:-1]
        return [Request(next(self._ids), params, stem, len(stem), first.max_len, 0, choices)]
