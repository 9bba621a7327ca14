"""The hash chain that names a block by its tokens and all before them, on nodes and in the coordinator."""

import hashlib
import struct
from collections.abc import Iterator
from typing import Protocol

from splitserve.core.sampling_params import SamplingParams


class Hashed(Protocol):
    """A node's sequence, or the coordinator's request."""

    tokens: list[int]
    scored: int | None
    block_hashes: list[bytes]

    @property
    def params(self) -> SamplingParams: ...

    """As far as they have been asked for, so that no block is hashed twice."""


def block_hash(of: Hashed, index: int, block_size: int) -> bytes:
    hashes = of.block_hashes
    while len(hashes) <= index:
        start = len(hashes) * block_size
        parent = hashes[-1] if hashes else _root(of.params.cache_salt)
        tokens = struct.pack(f"<{block_size}I", *of.tokens[start : start + block_size])
        hashes.append(hashlib.blake2b(parent + tokens, digest_size=32).digest())
    return hashes[index]


def prefix_hashes(of: Hashed, length: int, block_size: int) -> Iterator[bytes]:
    """Of the blocks that a cache could supply. It holds no logits, so the last token is always computed."""
    return (block_hash(of, index, block_size) for index in range(((of.scored or length) - 1) // block_size))


def short_key(block_hash: bytes) -> int:
    """Enough of a hash to route by. A collision costs a poor choice of node, never a wrong block."""
    return int.from_bytes(block_hash[:8], "little")


def _root(salt: str | None) -> bytes:
    """What a first block is chained to. No salt gives the hash of a block."""
    if salt is None:
        return b""
    return hashlib.blake2b(salt.encode(errors="surrogatepass"), digest_size=32, person=b"salt").digest()
