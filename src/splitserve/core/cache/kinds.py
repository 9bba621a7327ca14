"""The kinds of cache that a layer can keep, and the shape of a block that follows from them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from splitserve.core.sharding import ALL, Shard


@dataclass(frozen=True)
class FullAttention:
    """A key and a value for every position and KV head. Ranks divide the heads."""

    heads: int
    head_dim: int

    def token_elements(self, shard: Shard = ALL) -> int:
        return 2 * len(shard.heads(self.heads)) * self.head_dim


@dataclass(frozen=True)
class SlidingWindow(FullAttention):
    """A query reads only the last `window` positions. A sequence still keeps, and sends, every block."""

    window: int


CacheKind = FullAttention | SlidingWindow


class KvShape(NamedTuple):
    """A block of the whole model is [layer, kv head], and then a tail. A rank's has its own of each."""

    layers: int
    heads: int
    head_bytes: int
    tail_bytes: int = 0
    """The draft model's block, which lies on rank 0."""

    @staticmethod
    def of(layers: Sequence[CacheKind], head_bytes: Callable[[CacheKind], int]) -> "KvShape":
        """`head_bytes` gives the room that the back end needs for one head of one block."""
        shapes = {(kind.heads, head_bytes(kind)) for kind in layers}
        if len(shapes) != 1:
            raise ValueError("layers that share a block table must have caches of one shape")
        return KvShape(len(layers), *shapes.pop())

    def block_bytes(self, shard: Shard = ALL) -> int:
        own = len(shard.layers(self.layers)) * len(shard.heads(self.heads)) * self.head_bytes
        return own + (0 if shard.rank else self.tail_bytes)
