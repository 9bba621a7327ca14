"""The penalties, `logit_bias` and `min_tokens`, as the sampling kernel's edits.

What the request fixes is made once for all of its sequences. What depends on a sequence's tokens grows by one
edit a step at most. Both are functions of the parameters and the tokens, so neither ever travels.
"""

from bisect import bisect_left
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from paged_engine.core.sampling_params import SamplingParams
from paged_engine.core.sequence import Sequence
from paged_kernels.sampling import EDIT

Ids = NDArray[np.int32]
Edits = NDArray[np.int32]
"""The words of EDIT records, which numpy copies much faster than the records."""

EDIT_WORDS = EDIT.itemsize // 4


class Biases:
    """`logit_bias`, and the stop ids that `min_tokens` holds back."""

    def __init__(self, logit_bias: dict[int, float], banned: tuple[int, ...], vocabulary: int) -> None:
        self._source = logit_bias  # whose `id` names this
        self.by_id = logit_bias | dict.fromkeys(banned, -np.inf) if banned else logit_bias
        ids = np.fromiter(self.by_id, np.int32, len(self.by_id))
        order = ids.argsort()[: np.count_nonzero(ids < vocabulary)]
        self._ids, self._values = ids[order], np.fromiter(self.by_id.values(), float, len(ids))[order]
        edits = np.zeros(len(order), EDIT)
        edits["token_id"], edits["offset"] = self._ids, self._values
        self.edits: Edits = edits.view(np.int32)

    def of(self, ids: Ids) -> NDArray[np.float64] | float:
        if not len(self._ids):
            return 0.0
        at = self._ids.searchsorted(ids).clip(max=len(self._ids) - 1)
        return np.where(self._ids[at] == ids, self._values[at], 0.0)


class History:
    """An edit for each penalised token of a sequence, with that token's bias.

    Those that the sequence had when it came are in order of id, and the others follow as they appear.
    """

    def __init__(self, sequence: Sequence, prompt_ids: Ids, biases: Biases, vocabulary: int) -> None:
        params = self._params = sequence.params
        self.biases = biases
        self.held_back = _holds_back(sequence)
        self._read = len(sequence.tokens)
        output = np.array(sequence.tokens[sequence.prompt_len :] if _penalises(params) else (), np.int32)
        output = output[output < vocabulary]
        ids = self._sorted_ids = np.union1d(prompt_ids, output) if len(output) else prompt_ids
        self._later: dict[int, int] = {}
        counts = np.bincount(ids.searchsorted(output), minlength=len(ids))
        edits = np.zeros(len(ids), EDIT)
        edits["token_id"], edits["repeated"] = ids, params.repetition_penalty != 1
        edits["offset"] = self._penalty(counts) + biases.of(ids)
        self._use(edits.view(np.int32), counts.astype(np.int32))

    def edits(self, tokens: list[int], vocabulary: int) -> Edits:
        if _penalises(self._params):
            for token_id in tokens[self._read :]:
                if token_id < vocabulary:
                    self._count(token_id)
            self._read = len(tokens)
        return self._words[: (len(self._sorted_ids) + len(self._later)) * EDIT_WORDS]

    def _penalty(self, count: Any) -> Any:
        return -self._params.frequency_penalty * count - self._params.presence_penalty * (count > 0)

    def _count(self, token_id: int) -> None:
        index = bisect_left(self._sorted_ids.data, token_id)
        if index == len(self._sorted_ids) or self._sorted_ids.item(index) != token_id:
            index = self._later.setdefault(token_id, len(self._sorted_ids) + len(self._later))
        if index == len(self._counts):
            self._use(self._words, self._counts)
        count = self._counts[index] = self._counts.item(index) + 1
        offset = self._penalty(count) + self.biases.by_id.get(token_id, 0.0)
        self._records[index] = token_id, self._params.repetition_penalty != 1, offset

    def _use(self, words: Edits, counts: Ids) -> None:
        """With room for more."""
        spare = len(counts) // 4 + 64
        self._words = np.concatenate([words, np.zeros(spare * EDIT_WORDS, np.int32)])
        self._counts = np.concatenate([counts, np.zeros(spare, np.int32)])
        self._records = self._words.view(EDIT)


class Penalties:
    def __init__(self, vocabulary: int) -> None:
        self.vocabulary = vocabulary
        self._histories: WeakKeyDictionary[Sequence, History] = WeakKeyDictionary()
        self._biases: WeakValueDictionary[tuple[int, tuple[int, ...]], Biases] = WeakValueDictionary()
        self._last_prompt: list[int] = []
        self._last_ids = np.empty(0, np.int32)

    def edits(self, sequence: Sequence) -> tuple[Biases, Edits] | None:
        """Those that it shares, and its own, which overrule them. Its tokens may only ever have grown."""
        params, held_back = sequence.params, _holds_back(sequence)
        if not (_penalises(params) or params.logit_bias or held_back):
            return None
        history = self._histories.get(sequence)
        if history is None or history.held_back != held_back:
            biases = self._biases_of(params.logit_bias, params.stop_token_ids if held_back else ())
            history = History(sequence, self._prompt_ids(sequence), biases, self.vocabulary)
            self._histories[sequence] = history
        return history.biases, history.edits(sequence.tokens, self.vocabulary)

    def _biases_of(self, logit_bias: dict[int, float], banned: tuple[int, ...]) -> Biases:
        key = id(logit_bias) if logit_bias else 0, banned
        biases = self._biases.get(key)
        if biases is None:
            biases = self._biases[key] = Biases(logit_bias, banned, self.vocabulary)
        return biases

    def _prompt_ids(self, sequence: Sequence) -> Ids:
        """The choices of a prompt come in a row, and it is sorted once for all of them."""
        prompt = sequence.tokens[: sequence.prompt_len] if sequence.params.repetition_penalty != 1 else []
        if prompt != self._last_prompt:
            ids = np.unique(np.array(prompt, np.int32))
            self._last_prompt, self._last_ids = prompt, ids[ids < self.vocabulary]
        return self._last_ids


def _penalises(params: SamplingParams) -> bool:
    return bool(params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty)


def _holds_back(sequence: Sequence) -> bool:
    return len(sequence.tokens) - sequence.prompt_len < sequence.params.min_tokens
