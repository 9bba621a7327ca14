"""The allocator: how many holders each KV block has."""

from splitserve.core.cache.prefix_cache import PrefixCache


class BlockPool:
    """A block is *in use* while anything refers to it, then *cached* if the cache keeps it, else *free*."""

    def __init__(self, total: int, block_size: int, *, caching: bool = True) -> None:
        self.total = total
        self.block_size = block_size
        self.caching = caching
        self.cache = PrefixCache()
        self._references = [0] * total
        self._free = list(reversed(range(total)))  # a stack, so pages already touched are used again first

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def cached(self) -> int:
        return len(self.cache.evictable)

    @property
    def available(self) -> int:
        return len(self._free) + len(self.cache.evictable)

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def allocate(self, count: int) -> list[int]:
        """Take free blocks, and when they run out, those that the cache gives up."""
        blocks = [self._free.pop() if self._free else self.cache.evict() for _ in range(count)]
        for block in blocks:
            self._references[block] = 1
        return blocks

    def retain(self, blocks: list[int]) -> None:
        for block in blocks:
            self._references[block] += 1
        self.cache.lock(blocks)

    def release(self, blocks: list[int]) -> None:
        unused = []
        # Last block first: a prefix must outlive its continuations, which are useless without it.
        for block in reversed(blocks):
            if self._references[block] == 0:
                raise RuntimeError(f"block {block} was released more often than it was retained")
            self._references[block] -= 1
            if self._references[block] == 0:
                unused.append(block)
        if unused:
            self._free += self.cache.unlock(unused)

    def reset_cache(self) -> None:
        """Blocks in use stay with their holders."""
        self._free += self.cache.reset()
