"""Turns sequences into the sampling kernel's inputs, and its outputs into tokens."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from splitserve.core.sampling_params import SamplingParams
from splitserve.core.sequence import Sequence, Token
from splitserve.core.step import Chunk
from splitserve.engine.sampling.penalties import EDIT_WORDS, Biases, Edits, Penalties
from splitserve.kernels.interface import Kernels
from splitserve.kernels.sampling import EDIT, SETTINGS, Samples, SamplingBatch

GREEDY_BELOW = 1e-5
"""A lower temperature counts as 0, as in vLLM."""

_LIMIT = 1e37
"""Settings are kept between this and its reciprocal, so that float32 rounds none to zero or infinity."""


class Score(NamedTuple):
    """A row whose token is known. An offset beyond any logit makes the kernel pick it."""

    token_id: int
    logprobs: int


Row = Sequence | Score


def rows_of(chunks: list[Chunk]) -> list[Row]:
    """What each row of a step's logits is for."""
    rows: list[Row] = []
    for chunk in chunks:
        sequence = chunk.sequence
        if chunk.samples:
            rows.append(sequence)
        elif sequence.scored is not None:
            rows += [Score(sequence.tokens[at + 1], sequence.params.logprobs or 0) for at in chunk.scores]
    return rows


def sample(kernels: Kernels, logits: Tensor, sequences: list[Sequence]) -> list[Token]:
    """Pick each sequence's next token from its row of `logits`, which has a column for each real token."""
    batch = sampling_batch([*sequences], Penalties(logits.shape[1]))
    return to_tokens(batch, kernels.sample(logits, batch))


class _EditList:
    def __init__(self) -> None:
        self.parts: list[Edits] = [np.empty(0, np.int32)]
        self.count = 0
        self._shared: dict[Biases, tuple[int, int]] = {}

    def add(self, edits: Edits) -> tuple[int, int]:
        """Returns the index of the first, and their number."""
        first, count = self.count, len(edits) // EDIT_WORDS
        self.parts.append(edits)
        self.count += count
        return first, count

    def share(self, biases: Biases) -> tuple[int, int]:
        if biases not in self._shared:
            self._shared[biases] = self.add(biases.edits)
        return self._shared[biases]


def sampling_batch(rows: list[Row], penalties: Penalties) -> SamplingBatch:
    settings, edits, vocabulary = [], _EditList(), penalties.vocabulary
    for row in rows:
        own = shared = 0, 0
        if isinstance(row, Score):
            forced = np.array([(row.token_id, 0, _LIMIT)] * (row.token_id < vocabulary), EDIT)
            own = edits.add(forced.view(np.int32))
            fields: tuple[float, ...] = (0, 0, 1, 0, 1, 0, 0, 0, 0, min(row.logprobs, vocabulary))
        else:
            fields = _settings(row, vocabulary)
            if found := penalties.edits(row):
                biases, own_edits = found
                shared, own = edits.share(biases) if biases.by_id else shared, edits.add(own_edits)
        settings.append((*fields, *own, *shared))
    return SamplingBatch(
        np.array(settings, SETTINGS), penalties.joined(edits.parts, edits.count * EDIT_WORDS).view(EDIT)
    )


def to_tokens(batch: SamplingBatch, samples: Samples) -> list[Token]:
    tokens = [Token(token_id) for token_id in samples["token_id"].tolist()]
    for row, count in enumerate(batch.settings["logprobs"].tolist()):
        if count >= 0:
            _, logprob, top_ids, top_logprobs = samples[row].item()
            top = zip(top_ids[:count].tolist(), top_logprobs[:count].tolist(), strict=True)
            tokens[row] = Token(tokens[row].id, logprob, tuple(top))
    return tokens


def _is_greedy(params: SamplingParams, vocabulary: int) -> bool:
    # The likeliest token has at least an even share, so it alone fills a top_p that is smaller still.
    return params.temperature < GREEDY_BELOW or params.top_k == 1 or params.top_p * vocabulary <= 1


def _settings(sequence: Sequence, vocabulary: int) -> tuple[float, ...]:
    """The fields of SETTINGS that come before the edits."""
    params = sequence.params
    seed_high, seed_low = divmod((params.seed or 0) % 2**64, 2**32)
    return (
        0.0 if _is_greedy(params, vocabulary) else min(params.temperature, _LIMIT),
        params.top_k if 0 < params.top_k < vocabulary else 0,
        params.top_p,
        params.min_p,
        min(max(params.repetition_penalty, 1 / _LIMIT), _LIMIT),
        seed_low,
        seed_high,
        sequence.choice,
        len(sequence.tokens),
        -1 if params.logprobs is None else min(params.logprobs, vocabulary),
    )
