"""Tokens kept until an answer is written. Packed, they take a tenth of the room and no collector's time."""

import io
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

import msgpack

from splitserve.core.sequence import Token
from splitserve.text.stream import Delta

Item = TypeVar("Item", Token, Delta)


def pack(items: list[Item]) -> bytes:
    packed: bytes = msgpack.packb(items, buf_size=256)
    return packed


def unpack_tokens(packed: bytes) -> list[Token]:
    return list(map(Token._make, msgpack.unpackb(packed, use_list=False)))


class TokenLog(Generic[Item]):
    def __init__(self, unpack: Callable[[Any], Item]) -> None:
        self._unpack: Callable[[Any], Item] = unpack
        self._packed = io.BytesIO()
        self.last: Item | None = None

    def extend(self, items: list[Item]) -> int:
        """Returns the bytes that they take."""
        self.last = items[-1]
        return self._packed.write(pack(items))

    def __iter__(self) -> Iterator[Item]:
        for batch in msgpack.Unpacker(io.BytesIO(self._packed.getvalue()), use_list=False):
            yield from map(self._unpack, batch)


def score_log() -> TokenLog[Token]:
    return TokenLog(Token._make)


def delta_log() -> TokenLog[Delta]:
    return TokenLog(lambda fields: Delta(Token._make(fields[0]), *fields[1:]))
