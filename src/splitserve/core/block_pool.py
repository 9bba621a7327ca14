from splitserve.core.cache.block_pool import BlockPool as BlockPool
