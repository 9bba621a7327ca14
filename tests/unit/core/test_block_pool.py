import pytest

from splitserve.core.cache.block_pool import BlockPool
from splitserve.core.cache.hashing import block_hash
from splitserve.core.request import Request
from splitserve.core.sampling_params import SamplingParams
from splitserve.core.sequence import Sequence


def test_the_block_used_longest_ago_is_evicted_and_a_tail_before_its_prefix():
    pool = BlockPool(4, 2)
    first, second = pool.allocate(2), pool.allocate(2)
    for block, name in zip(first + second, (b"a", b"ab", b"c", b"cd"), strict=True):
        pool.cache.insert(block, name)
    pool.release(first)
    pool.release(second)
    pool.retain(pool.cache.match([b"a", b"ab"]))
    pool.release(first)

    assert pool.allocate(1) == [second[1]]
    assert pool.cache.match([b"c", b"cd"]) == [second[0]]
    assert pool.cache.match([b"a", b"ab"]) == first


def test_a_block_stays_in_use_until_its_last_holder_lets_go():
    pool = BlockPool(1, 2)
    blocks = pool.allocate(1)
    pool.retain(blocks)
    pool.release(blocks)
    assert pool.available == 0
    pool.release(blocks)
    assert (pool.free, pool.cached) == (1, 0)
    with pytest.raises(RuntimeError, match="released more often"):
        pool.release(blocks)


def test_a_hash_covers_the_blocks_before_it():
    one, other = (Sequence(0, 0, Request([*first, 5, 6], SamplingParams())) for first in ([1, 2], [3, 4]))
    assert block_hash(one, 1, 2) != block_hash(other, 1, 2)
