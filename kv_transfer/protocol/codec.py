"""Messages as msgpack, validated back into their types."""

from typing import Any, get_args

import msgpack
from pydantic import TypeAdapter

from kv_transfer.protocol.messages import Control, Envelope


class MalformedMessageError(ValueError):
    """Bytes from a peer that are not a message of this protocol."""


class Codec:
    """Encodes any member of a union of dataclasses, after a few plain header values."""

    def __init__(self, union: Any) -> None:
        self._adapters: dict[str, TypeAdapter[Any]] = {
            kind.__name__: TypeAdapter(kind) for kind in get_args(union)
        }

    def encode(self, message: object, *header: int | str) -> bytes:
        name = type(message).__name__
        packed: bytes = msgpack.packb([name, self._adapters[name].dump_python(message), *header])
        return packed

    def decode(self, data: bytes, *header_types: type) -> tuple[Any, ...]:
        """The header values, then the message."""
        try:
            name, fields, *header = msgpack.unpackb(data, strict_map_key=False)
            message = self._adapters[name].validate_python(fields)
        except (ValueError, TypeError, KeyError, msgpack.UnpackException) as error:
            raise MalformedMessageError(f"{type(error).__name__}: {str(error)[:200]!r}") from error
        if tuple(map(type, header)) != header_types:
            raise MalformedMessageError(f"{name} has the wrong header")
        return (*header, message)


class EnvelopeCodec:
    def __init__(self) -> None:
        self._codec = Codec(Control)

    def encode(self, envelope: Envelope) -> bytes:
        return self._codec.encode(envelope.message, envelope.sender, envelope.receiver, envelope.serial)

    def decode(self, data: bytes) -> Envelope:
        return Envelope(*self._codec.decode(data, str, str, int))
