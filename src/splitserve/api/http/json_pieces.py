"""Writes JSON whose long arrays are made as they are sent, so that no answer is ever held whole."""

import itertools
import uuid
from collections.abc import Iterable, Iterator
from typing import Any

from pydantic_core import to_json

Written = bytes | Iterator[bytes]
"""Part of an answer. One that may be long comes in pieces, which are made off the event loop."""

_ITEMS_AT_ONCE = 128


class LazyArray:
    def __init__(self, items: Iterable[Any], at_once: int = _ITEMS_AT_ONCE) -> None:
        self._items = iter(items)
        self._at_once = at_once

    def pieces(self) -> Iterator[bytes]:
        opening = b"["
        while batch := list(itertools.islice(self._items, self._at_once)):
            yield from _pieces(batch, opening, slice(1, -1))
            opening = b","
        yield b"[]" if opening == b"[" else b"]"


def array(items: Iterable[Any]) -> list[Any] | LazyArray:
    """A list if it is short, which needs no `json_pieces` to be written."""
    rest = iter(items)
    first = list(itertools.islice(rest, _ITEMS_AT_ONCE))
    return first if len(first) < _ITEMS_AT_ONCE else LazyArray(itertools.chain(first, rest))


def json_pieces(document: Any) -> Iterator[bytes]:
    return _pieces(document, b"", slice(None))


def _pieces(document: Any, opening: bytes, part: slice) -> Iterator[bytes]:
    arrays: list[LazyArray] = []
    marker = uuid.uuid4().hex

    def stand_in(lazy: LazyArray) -> str:
        arrays.append(lazy)
        return marker

    first, *others = to_json(document, fallback=stand_in)[part].split(to_json(marker))
    yield opening + first
    for lazy, after in zip(arrays, others, strict=True):
        yield from lazy.pieces()
        yield after
