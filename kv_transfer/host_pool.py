"""A KV pool in the host's memory."""

import contextlib
import mmap
import os
from collections.abc import Iterator

import numpy as np

from kv_transfer.pool_memory import PoolHandle, Region, neighbour_runs


class HostPool:
    """A `PoolMemory`.

    It is a `memfd` where the system has them: a peer on this host can map it, it needs no clean-up after
    SIGKILL, and the size of `/dev/shm` does not limit it.
    """

    def __init__(self, blocks: int, block_bytes: int) -> None:
        self.blocks = blocks
        self.block_bytes = block_bytes
        self.shareable = hasattr(os, "memfd_create")
        self._descriptor = -1
        size = (blocks + 1) * block_bytes
        if self.shareable:
            self._descriptor = os.memfd_create("splitserve-kv")
            os.ftruncate(self._descriptor, size)
        mapping = mmap.mmap(self._descriptor, size)
        self.for_runner = memoryview(mapping)[: blocks * block_bytes]
        self.rows = np.frombuffer(mapping, np.uint8).reshape(blocks + 1, block_bytes)

    def share(self) -> PoolHandle:
        return PoolHandle(b"memfd", [self._descriptor])

    def open_peer(self, handle: PoolHandle) -> "_MappedPool":
        if not handle.descriptors:
            raise ConnectionRefusedError("the receiver did not share its pool")
        with open(handle.descriptors[0], "r+b", buffering=0) as file:
            return _MappedPool(self, mmap.mmap(file.fileno(), 0))

    def region(self) -> Region:
        return Region(self.rows.ctypes.data, self.rows.nbytes, None, self.rows)

    def outgoing(self, blocks: list[int]) -> Iterator[memoryview]:
        return (self.rows[block].data for block in blocks)

    def incoming(self, block: int) -> contextlib.nullcontext[memoryview]:
        return contextlib.nullcontext(self.rows[block].data)

    def close(self) -> None:
        if self.shareable:
            os.close(self._descriptor)


class _MappedPool:
    def __init__(self, local: HostPool, mapping: mmap.mmap) -> None:
        self._local = local
        self._rows = np.frombuffer(mapping, np.uint8).reshape(-1, local.block_bytes)
        self.blocks = len(self._rows) - 1

    def copy(self, sources: list[int], targets: list[int]) -> None:
        for source, target in neighbour_runs(sources, targets):
            self._rows[target] = self._local.rows[source]

    def prepare(self, targets: list[int]) -> None:
        """A page's first use costs several times its copy, and reading it pays that."""
        for block in targets:
            self._rows[block, :: mmap.PAGESIZE].max()

    def close(self) -> None:
        del self._rows  # unmaps the pool, whose memory would otherwise outlive its node
