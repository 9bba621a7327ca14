"""Who holds which KV block, and which blocks a later prompt can reuse."""

import hashlib
import struct
from collections import OrderedDict
from collections.abc import Iterable


def hash_block(parent: bytes, tokens: list[int]) -> bytes:
    """A block's name in the prefix cache. Chained, so it covers every token before the block too."""
    return hashlib.blake2b(parent + struct.pack(f"<{len(tokens)}I", *tokens), digest_size=32).digest()


def first_parent(salt: str | None) -> bytes:
    """What a sequence's first block is chained to. No salt gives the hash of a block."""
    if salt is None:
        return b""
    return hashlib.blake2b(salt.encode(errors="surrogatepass"), digest_size=32, person=b"salt").digest()


def short_key(block_hash: bytes) -> int:
    """Enough of a hash to route by. A collision costs a poor choice of node, never a wrong block."""
    return int.from_bytes(block_hash[:8], "little")


class BlockPool:
    """A block is *in use* while anything refers to it, then *cached* if it has a hash, and else *free*."""

    def __init__(self, total: int, block_size: int, *, caching: bool = True) -> None:
        self.total = total
        self.block_size = block_size
        self.caching = caching
        self._references = [0] * total
        self._free = list(reversed(range(total)))  # a stack, so pages already touched are used again first
        self._cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        self._changes: dict[bytes, bool] = {}  # whether a hash came or went; the two cancel out

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def cached(self) -> int:
        return len(self._cached)

    @property
    def available(self) -> int:
        return len(self._free) + len(self._cached)

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def is_cached(self, block: int) -> bool:
        return block in self._cached

    def allocate(self, count: int) -> list[int]:
        """Take free blocks, and when they run out the cached ones that were used longest ago."""
        blocks = [self._free.pop() if self._free else self._evict() for _ in range(count)]
        self.retain(blocks)
        return blocks

    def retain(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._references[block] += 1
            self._cached.pop(block, None)

    def release(self, blocks: list[int]) -> None:
        # Last block first: a prefix must outlive its continuations, which are useless without it.
        for block in reversed(blocks):
            if self._references[block] == 0:
                raise RuntimeError(f"block {block} was released more often than it was retained")
            self._references[block] -= 1
            if self._references[block] > 0:
                continue
            if block in self._hash_of:
                self._cached[block] = None
            else:
                self._free.append(block)

    def publish(self, block: int, block_hash: bytes) -> None:
        """Offer a full block, whose KV is all there, to later prompts."""
        if block_hash not in self._block_of:
            self._block_of[block_hash] = block
            self._hash_of[block] = block_hash
            self._note(block_hash, known=True)

    def match(self, hashes: Iterable[bytes]) -> list[int]:
        """The blocks of the longest known prefix. The caller retains them before it allocates."""
        blocks = []
        for block_hash in hashes:
            block = self._block_of.get(block_hash)
            if block is None:
                break
            blocks.append(block)
        return blocks

    def forget(self) -> None:
        """Empty the prefix cache. Blocks in use stay with their holders."""
        self._free += self._cached
        self._cached.clear()
        for block_hash in self._block_of:
            self._note(block_hash, known=False)
        self._block_of.clear()
        self._hash_of.clear()

    def take_changes(self) -> tuple[list[int], list[int]]:
        """The keys that the prefix cache has gained and lost since the last call."""
        changes, self._changes = self._changes, {}
        gained = [short_key(block_hash) for block_hash, known in changes.items() if known]
        return gained, [short_key(block_hash) for block_hash, known in changes.items() if not known]

    def restate(self) -> None:
        """Count the whole cache as gained, for a listener that knows nothing of it."""
        self._changes = dict.fromkeys(self._block_of, True)

    def _note(self, block_hash: bytes, *, known: bool) -> None:
        if self._changes.pop(block_hash, None) is None:
            self._changes[block_hash] = known

    def _evict(self) -> int:
        block, _ = self._cached.popitem(last=False)
        block_hash = self._hash_of.pop(block)
        del self._block_of[block_hash]
        self._note(block_hash, known=False)
        return block
