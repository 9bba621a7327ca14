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
        self._member_of: dict[int, Member] = {}

    def keys_of(self, member: Member) -> set[int]:
        return self._keys.get(member, set())

    def update(self, member: Member, gained: list[int], lost: list[int]) -> None:
        if member not in self._keys:
            taken = sum(self._member_of)
            self._keys[member], self._bit_of[member] = set(), (taken + 1) & ~taken
            self._member_of[self._bit_of[member]] = member
        keys, bit, holders = self._keys[member], self._bit_of[member], self._holders
        for key in keys.intersection(lost):
            keys.remove(key)
            holders[key] ^= bit
            if not holders[key]:
                del holders[key]
        for key in gained[: member.info.blocks - len(keys)]:
            keys.add(key)
            holders[key] = holders.get(key, 0) | bit

    def remove(self, member: Member) -> None:
        if member in self._keys:
            self.update(member, [], list(self._keys[member]))
            del self._keys[member], self._member_of[self._bit_of.pop(member)]

    def cached_tokens(self, request: Request, block_size: int) -> dict[Member, int]:
        """How much of the request each node would find, for those that would find any. The most is last."""
        found: dict[Member, int] = {}
        still, tokens = sum(self._member_of), 0
        for key in _keys(request, block_size):
            holders = self._holders.get(key, 0) & still
            if tokens and holders != still:
                found |= dict.fromkeys(self._members(still ^ holders), tokens)
            still, tokens = holders, tokens + block_size
            if not still:
                break
        return found | dict.fromkeys(self._members(still if tokens else 0), tokens)

    def _members(self, bits: int) -> Iterator[Member]:
        while bits:
            yield self._member_of[bits & -bits]
            bits &= bits - 1


def _keys(request: Request, block_size: int) -> Iterator[int]:
    """Hashed only as far as they are read, and only once."""
    hashes = request.block_hashes
    for index in range(((request.scored or len(request.tokens)) - 1) // block_size):
        if index == len(hashes):
            parent = hashes[-1] if hashes else first_parent(request.params.cache_salt)
            hashes.append(hash_block(parent, request.tokens[index * block_size : (index + 1) * block_size]))
        yield short_key(hashes[index])
