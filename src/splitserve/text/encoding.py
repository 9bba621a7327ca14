"""Tokenising long text in bounded memory, and a chat's text with some control tokens left as text."""

import secrets
from collections.abc import Iterator
from typing import Any

import tokenizers

from splitserve.text.control_tokens import ControlTokens, PromptText

WINDOW = 2**16
"""Characters that are tokenised at once. The tokenizers library takes hundreds of bytes for each."""


def windows_of_ids(backend: Any, text: str, longest_token: int) -> Iterator[list[int]]:
    """The ids of the whole text, in order. Windows overlap, and are joined only where they agree."""

    def encode(start: int, end: int) -> list[int]:
        # The batch call releases the GIL, so streams keep flowing while a long prompt is tokenised.
        (encoding,) = backend.encode_batch_fast([text[start:end]], add_special_tokens=False)
        ids: list[int] = encoding.ids
        return ids

    overlap = 32 * longest_token
    width = max(WINDOW, 8 * overlap)
    start, end, first = 0, width, 0
    ids = encode(start, end)
    while end < len(text):
        # Within a run of one character, only some starts keep in step with the tokens before them.
        for seam in range(end - overlap, end - overlap - longest_token, -1):
            shared = encode(seam, end)
            half = len(shared) // 2
            if not half or shared[half:] != ids[half - len(shared) :]:
                continue
            following = encode(seam, seam + width)
            if following[: half + 1] == shared[: half + 1]:
                yield ids[first : half - len(shared)]
                start, end, first, ids = seam, seam + width, half, following
                break
        else:
            end += end - start
            ids = encode(start, end)
    yield ids[first:]


class ChatEncoder:
    """A tokenizer on the same vocabulary that knows control tokens only by secret names.

    Their spellings are ordinary text to it, and the text around them is split as it always is.
    """

    def __init__(self, backend: Any, control: ControlTokens, longest_token: int, unknown: str | None) -> None:
        """`unknown` is the token, if any, that stands for characters outside the vocabulary."""
        self._control = control
        self._backend = tokenizers.Tokenizer(backend.model)
        self._backend.normalizer, self._backend.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
        added, secret = backend.get_added_tokens_decoder(), secrets.token_hex(8)
        self._names: dict[str, str] = {}
        renamed = {}
        for token_id, token in added.items():
            if token.content in control.spellings:
                name = self._names[token.content] = f"<{secret}{token_id}>"
                token = tokenizers.AddedToken(
                    name, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False
                )
            renamed[token_id] = token
        self._backend.add_tokens(list(renamed.values()))
        self._longest = max([longest_token, *map(len, self._names.values())])
        self._true_ids = {self._backend.token_to_id(token.content): [i] for i, token in renamed.items()}
        # A vocabulary can hold a control token as a word, which the spelling alone would then become.
        for spelling in control.spellings - {unknown, getattr(backend.model, "unk_token", None)}:
            if (word := backend.model.token_to_id(spelling)) is not None:
                self._true_ids[word] = [t.id for letter in spelling for t in backend.model.tokenize(letter)]
        # Such a normalizer can make a spelling out of other characters, as NFKC does out of wide ones.
        self._finds_lookalikes = (
            backend.normalizer is not None
            and backend.normalizer.normalize_str("a") == "a"
            and any(token.normalized and token.content in control.spellings for token in added.values())
        )

    def is_needed(self, prompt: PromptText) -> bool:
        return prompt.quoted is not None and (bool(prompt.quoted) or self._finds_lookalikes)

    def windows_of_ids(self, prompt: PromptText) -> Iterator[list[int]]:
        text, quoted, pieces, used = prompt.text, set(prompt.quoted or ()), [], 0
        for match in self._control.find(text):
            if match.start() not in quoted:
                pieces += [text[used : match.start()], self._names[match[0]]]
                used = match.end()
        for ids in windows_of_ids(self._backend, "".join([*pieces, text[used:]]), self._longest):
            yield [true_id for i in ids for true_id in self._true_ids.get(i, (i,))]
