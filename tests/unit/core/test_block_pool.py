import pytest

from splitserve.core.block_pool import BlockPool, hash_block


def test_the_block_used_longest_ago_is_evicted_and_a_tail_before_its_prefix():
    pool = BlockPool(4, 2)
    first, second = pool.allocate(2), pool.allocate(2)
    for block, name in zip(first + second, (b"a", b"ab", b"c", b"cd"), strict=True):
        pool.publish(block, name)
    pool.release(first)
    pool.release(second)
    pool.retain(pool.match([b"a", b"ab"]))
    pool.release(first)

    assert pool.allocate(1) == [second[1]]
    assert pool.match([b"c", b"cd"]) == [second[0]]
    assert pool.match([b"a", b"ab"]) == first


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
    assert hash_block(hash_block(b"", [1, 2]), [5, 6]) != hash_block(hash_block(b"", [3, 4]), [5, 6])
