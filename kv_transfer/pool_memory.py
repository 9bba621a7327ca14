"""The one allocation that holds a node's KV blocks."""

import mmap
import os

import numpy as np


class PoolMemory:
    """`blocks` blocks for the runner, and one more on which links are timed.

    It is a `memfd` where the system has them: a peer on this host can map it, it needs no clean-up after
    SIGKILL, and the size of `/dev/shm` does not limit it.
    """

    def __init__(self, blocks: int, block_bytes: int) -> None:
        self.blocks = blocks
        self.block_bytes = block_bytes
        self.descriptor: int | None = None
        size = (blocks + 1) * block_bytes
        if hasattr(os, "memfd_create"):
            self.descriptor = os.memfd_create("splitserve-kv")
            os.ftruncate(self.descriptor, size)
        mapping = mmap.mmap(-1 if self.descriptor is None else self.descriptor, size)
        self.for_runner = memoryview(mapping)[: blocks * block_bytes]
        self.rows = np.frombuffer(mapping, np.uint8).reshape(blocks + 1, block_bytes)

    @property
    def test_block(self) -> int:
        return self.blocks

    def close(self) -> None:
        if self.descriptor is not None:
            os.close(self.descriptor)
