"""Guided decoding on a node: which tokens each sequence's grammar allows next.

A matcher is a function of the grammar and the output so far, so a sequence that comes from elsewhere gets
a new one, which reads that output first. Compiling and catching up happen off the step loop.
"""

import functools
import logging
from concurrent import futures
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from paged_engine.core.sequence import Sequence, Token
from paged_engine.long_numbers import end_long_number
from paged_engine.sampler import Row
from paged_kernels.sampling import Masks

log = logging.getLogger(__name__)

_JSON_PART = '"json_schema":'
"""A key of the grammar's own JSON. Within a string, its quotes would be escaped."""
_CACHED_GRAMMARS = 128
_COMPILERS = 4
"""Threads. With several, a slow grammar does not hold up the quick ones."""


@dataclass(slots=True)
class _Guide:
    matcher: "futures.Future[LLMatcher | None]"
    """None if this node's tokenizer can take no grammar."""
    consumed: int
    """Of the sequence's tokens."""
    has_json: bool
    failed: bool = False


class Guides:
    def __init__(self, tokenizer_file: Path, vocabulary: int) -> None:
        self._words = -(-vocabulary // 32)
        self._tokenizer = _load(tokenizer_file, vocabulary)
        self._compiled = functools.lru_cache(_CACHED_GRAMMARS)(self._compile)
        self._guides: WeakKeyDictionary[Sequence, _Guide] = WeakKeyDictionary()
        self._threads = futures.ThreadPoolExecutor(_COMPILERS, "grammar")
        self.awaited: set[futures.Future[LLMatcher | None]] = set()
        """Matchers for which `is_ready` has said no since the last `wait`."""

    def is_ready(self, sequence: Sequence) -> bool:
        """The first call starts the work."""
        constraint = sequence.params.structured_outputs
        if constraint is None:
            return True
        guide = self._guides.get(sequence)
        if guide is None:
            output = sequence.tokens[sequence.prompt_len :]
            grammar = constraint.grammar or ""
            matcher = self._threads.submit(self._catch_up, grammar, output)
            guide = self._guides[sequence] = _Guide(matcher, len(sequence.tokens), _JSON_PART in grammar)
        if guide.matcher.done():
            return True
        self.awaited.add(guide.matcher)
        return False

    def wait(self, seconds: float) -> None:
        awaited, self.awaited = self.awaited, set()
        futures.wait(awaited, seconds, futures.FIRST_COMPLETED)

    def masks(self, rows: list[Row]) -> Masks | None:
        if not self._guides:
            return None
        guided = {i: row for i, row in enumerate(rows) if isinstance(row, Sequence) and row in self._guides}
        if not guided:
            return None
        bits = np.zeros((len(guided), self._words), np.int32)
        for sequence, allowed in zip(guided.values(), bits, strict=True):
            self._fill(sequence, allowed)
        return Masks(np.array(list(guided), np.int32), bits)

    def mark_failures(self, rows: list[Row], masks: Masks, tokens: list[Token]) -> None:
        for index in masks.rows.tolist():
            if self._guides[rows[index]].failed:
                tokens[index] = Token(0, finish_reason="error")

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _fill(self, sequence: Sequence, allowed: NDArray[np.int32]) -> None:
        guide = self._guides[sequence]
        if matcher := guide.matcher.result():
            matcher.consume_tokens(sequence.tokens[guide.consumed :])
            guide.consumed = len(sequence.tokens)
            matcher.unsafe_compute_mask_ptr(allowed.ctypes.data, allowed.nbytes)
        if matcher is None or self._tokenizer is None or matcher.is_error():
            log.warning("a grammar failed: %.200r", matcher.get_error() if matcher else "no tokenizer")
            guide.failed = True
            return
        # The matcher knows one way to end, and the sequence has its own.
        words, own = allowed.view(np.uint32), self._tokenizer.eos_token
        words[own // 32] &= ~np.uint32(1 << own % 32)
        may_stop = matcher.is_accepting()
        if guide.has_json:
            end_long_number(self._tokenizer, sequence.tokens, sequence.prompt_len, words, may_stop=may_stop)
        if may_stop:
            for token_id in sequence.params.stop_token_ids:
                if token_id < self._tokenizer.vocab_size:
                    words[token_id // 32] |= 1 << token_id % 32
        guide.failed = not allowed.any()

    def _catch_up(self, grammar: str, output: list[int]) -> LLMatcher | None:
        if self._tokenizer is None:
            return None
        matcher = self._compiled(grammar).deep_copy()
        matcher.consume_tokens(output)
        return matcher

    def _compile(self, grammar: str) -> LLMatcher:
        assert self._tokenizer is not None
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0)
        matcher.compute_bitmask()  # which builds the first of the lexer's states
        return matcher


def _load(file: Path, vocabulary: int) -> LLTokenizer | None:
    """At start, because it holds the interpreter's lock throughout."""
    if not file.is_file():
        return None
    try:
        return LLTokenizer(file.read_text(encoding="utf-8-sig"), vocabulary, slices=LLTokenizer.json_slices())
    except ValueError as error:
        log.warning("guided decoding is off, since llguidance cannot read %s: %s", file, error)
        return None
