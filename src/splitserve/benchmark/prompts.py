"""Random prompts with an exact number of tokens."""

import random
import re
from collections.abc import Iterable, Iterator
from itertools import islice

from tokenizers import Tokenizer

from splitserve.errors import SetupError
from splitserve.models.checkpoint.hub import Source
from splitserve.traces.trace import Segment

_WORD = re.compile(r"[Ġ▁ ]([A-Za-z]{2,})")
"""A vocabulary entry that starts a word, in byte-level or SentencePiece spelling."""
_FEWEST_WORDS, _MOST_WORDS = 16, 4096
_POOL_TOKENS = 1 << 17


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
    """Prompts are words of one token each, so they have the same length as ids and as text.

    Each segment is a word of its own and then a slice of one pool, which is quick enough to make while
    other requests are being timed.
    """

    def __init__(self, tokenizer: Tokenizer, rng: random.Random, prefix_tokens: int = 0) -> None:
        self._rng = rng
        self._words = {token: word for word, token in _single_token_words(tokenizer).items()}
        self._pool = rng.choices(list(self._words), k=_POOL_TOKENS)
        self._starts = self._deal()
        self._segments: dict[int, tuple[int, int]] = {}
        self._prefix = self._run(next(self._starts), prefix_tokens)

    def text(self, tokens: int, segments: Iterable[Segment] = ()) -> str:
        return " ".join(map(self._words.__getitem__, self.ids(tokens, segments)))

    def ids(self, tokens: int, segments: Iterable[Segment] = ()) -> list[int]:
        """The maker's prefix and then `tokens` more, which begin with the segments."""
        ids = list(self._prefix)
        for segment in segments:
            if segment.id not in self._segments:
                self._segments[segment.id] = next(self._starts)
            ids += self._run(self._segments[segment.id], segment.tokens)
            tokens -= segment.tokens
        return ids + self._run(next(self._starts), tokens) if tokens else ids

    def forget_segments(self) -> None:
        self._segments.clear()

    def _run(self, start: tuple[int, int], tokens: int) -> list[int]:
        opening, offset = start
        ids = [opening]
        while len(ids) < tokens:
            ids += self._pool[offset : offset + tokens - len(ids)]
            offset = 0
        return ids if tokens else []

    def _deal(self) -> Iterator[tuple[int, int]]:
        """No first word comes twice until all have been used, as some caches match a single token."""
        while True:
            for opening in self._rng.sample(list(self._words), len(self._words)):
                yield opening, self._rng.randrange(_POOL_TOKENS)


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
