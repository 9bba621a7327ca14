"""The one allocation that holds a node's KV blocks, as the transports see it."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol


class PoolHandle(NamedTuple):
    """What another process on this host needs to open a pool."""

    data: bytes
    descriptors: list[int]


class Region(NamedTuple):
    """Where a pool lies in its process, test block included."""

    address: int
    size: int
    gpu: int | None
    """The device's index, or None for host memory."""
    owner: object = None
    """Keeps the memory allocated, even once the pool is closed."""


class PeerPool(Protocol):
    """Another node's pool, opened for writing."""

    blocks: int

    def copy(self, sources: list[int], targets: list[int]) -> None:
        """Copy blocks of the local pool into this one, and return once they are there."""

    def prepare(self, targets: list[int]) -> None:
        """Make a later copy into these blocks cheaper, without changing them."""

    def close(self) -> None: ...


class PoolMemory(Protocol):
    """`blocks` blocks for the runner, and after them the *test block*, on which links are timed."""

    blocks: int
    block_bytes: int

    @property
    def shareable(self) -> bool: ...

    def share(self) -> PoolHandle:
        """Raises `OSError` if the system refuses, as `open_peer` does."""

    def open_peer(self, handle: PoolHandle) -> PeerPool:
        """Open another node's pool of the same kind, and close the handle's descriptors."""

    def region(self) -> Region:
        """For a library that reads and writes the pool by address. Call it on the thread that will."""

    def outgoing(self, blocks: list[int]) -> Iterator[memoryview]:
        """Each block's bytes in host memory. They stay valid for as long as the block is not written."""

    def incoming(self, block: int) -> AbstractContextManager[memoryview]:
        """Host memory to fill. The block holds those bytes once the context has been left."""

    def close(self) -> None: ...


def neighbour_runs(sources: list[int], targets: list[int]) -> Iterator[tuple[slice, slice]]:
    """Each stretch of blocks that are neighbours in both pools, so that one copy moves it."""
    first = 0
    for index in range(1, len(sources) + 1):
        source_end, target_end = sources[index - 1] + 1, targets[index - 1] + 1
        if index == len(sources) or (sources[index], targets[index]) != (source_end, target_end):
            yield slice(sources[first], source_end), slice(targets[first], target_end)
            first = index
