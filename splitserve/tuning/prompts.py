"""Random prompts with an exact number of tokens."""

import random
import re
from collections.abc import Iterator
from itertools import islice

from tokenizers import Tokenizer

from paged_engine.core.errors import SetupError
from paged_engine.hub import Source

_WORD = re.compile(r"[Ġ▁ ]([A-Za-z]{2,})")
"""A vocabulary entry that starts a word, in byte-level or SentencePiece spelling."""
_FEWEST_WORDS, _MOST_WORDS = 16, 4096


def load_tokenizer(name: str) -> Tokenizer:
    try:
        path = Source.find(name, None, "tokenizer.json").folder / "tokenizer.json"
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # tokenizers raises nothing narrower
        raise SetupError(f"Cannot load a tokenizer: {error} Name one with --tokenizer.") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


class PromptMaker:
    """Prompts are words of one token each, so they have the same length as ids and as text."""

    def __init__(self, tokenizer: Tokenizer, rng: random.Random, prefix_tokens: int = 0) -> None:
        self._rng = rng
        self._ids = _single_token_words(tokenizer)
        self._words = list(self._ids)
        self._openings = self._deal()
        self._prefix = [next(self._openings), *self._any(prefix_tokens - 1)] if prefix_tokens else []

    def text(self, tokens: int) -> str:
        return " ".join(self._draw(tokens))

    def ids(self, tokens: int) -> list[int]:
        return [self._ids[word] for word in self._draw(tokens)]

    def _draw(self, tokens: int) -> list[str]:
        return [*self._prefix, next(self._openings), *self._any(tokens - 1)]

    def _any(self, count: int) -> list[str]:
        return self._rng.choices(self._words, k=count)

    def _deal(self) -> Iterator[str]:
        """No first word comes twice until all have been used, as some caches match a single token."""
        while True:
            yield from self._rng.sample(self._words, len(self._words))


def _single_token_words(tokenizer: Tokenizer) -> dict[str, int]:
    """The words that are one token both at the start of a text and after a space, with the latter's id."""
    entries = ((tokenizer.id_to_token(token) or "", token) for token in range(tokenizer.get_vocab_size()))
    found = ((match[1], token) for entry, token in entries if (match := _WORD.fullmatch(entry)))
    words = dict(islice(found, _MOST_WORDS))  # low ids are the common words
    twice = tokenizer.encode_batch([f"{word} {word}" for word in words], add_special_tokens=False)
    kept = {
        word: token
        for (word, token), encoded in zip(words.items(), twice, strict=True)
        if encoded.ids[1:] == [token]
    }
    if len(kept) < _FEWEST_WORDS:
        raise SetupError("The tokenizer has too few whole words to make prompts from. Check --tokenizer.")
    return kept
