"""Which nodes have which prefixes cached.

Heartbeats bring the changes. A lost one ends its session, and the first of the next lists the whole cache,
so no gap lasts. The index may lag by a heartbeat, which can cost time but never changes an answer.
"""

from collections.abc import Iterator

from coordinator.registry import Member
from coordinator.request import Request
from paged_engine.core.block_pool import first_parent, hash_block, short_key


class CacheIndex:
    def __init__(self) -> None:
        self._holders: dict[int, int] = {}  # a bit for each member
        self._keys: dict[Member, set[int]] = {}
        self._bit_of: dict[Member, int] = {}
        self._member_at: dict[int, Member] = {}  # by the length of its bit
        self._everyone = 0

    def keys_of(self, member: Member) -> set[int]:
        return self._keys.get(member, set())

    def update(self, member: Member, gained: list[int], lost: list[int]) -> None:
        if member not in self._keys:
            free = (self._everyone + 1) & ~self._everyone
            self._keys[member], self._bit_of[member] = set(), free
            self._member_at[free.bit_length()] = member
            self._everyone |= free
        keys, bit, holders = self._keys[member], self._bit_of[member], self._holders
        for key in keys.intersection(lost):
            keys.remove(key)
            holders[key] ^= bit
            if not holders[key]:
                del holders[key]
        for key in gained[: member.info.blocks - len(keys)]:
            keys.add(key)
            # Most keys have one holder, and share its integer, which is long in a large cluster.
            holders[key] = holders[key] | bit if key in holders else bit

    def remove(self, member: Member) -> None:
        if member in self._keys:
            self.update(member, [], list(self._keys[member]))
            bit = self._bit_of.pop(member)
            del self._keys[member], self._member_at[bit.bit_length()]
            self._everyone ^= bit

    def cached_tokens(self, request: Request, block_size: int) -> dict[Member, int]:
        """How much of the request each node would find, for those that would find any. The most is last."""
        found: dict[Member, int] = {}
        still, tokens = self._everyone, 0
        for key in _keys(request, block_size):
            holders = self._holders.get(key, 0) & still
            if tokens and holders != still:
                found |= dict.fromkeys(self._members(still ^ holders), tokens)
            still, tokens = holders, tokens + block_size
            if not still:
                break
        return found | dict.fromkeys(self._members(still if tokens else 0), tokens)

    def _members(self, bits: int) -> Iterator[Member]:
        length = 0
        for zeros in f"{bits:b}"[::-1].split("1")[:-1]:
            length += len(zeros) + 1
            yield self._member_at[length]


def _keys(request: Request, block_size: int) -> Iterator[int]:
    """Hashed only as far as they are read, and only once."""
    hashes = request.block_hashes
    for index in range(((request.scored or len(request.tokens)) - 1) // block_size):
        if index == len(hashes):
            parent = hashes[-1] if hashes else first_parent(request.params.cache_salt)
            hashes.append(hash_block(parent, request.tokens[index * block_size : (index + 1) * block_size]))
        yield short_key(hashes[index])
