"""A KV pool in a GPU's memory. Its CUDA paths have not yet run on hardware.

Copies run on each thread's own stream, beside the steps. They need no event of their own: a block is pushed
only after the node has waited for the event that ends the step which wrote it, a block is granted only when
no step in flight uses it, and every copy is waited for before its notice goes out. The same holds
for the copies that UCX makes on streams of its own.
"""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence

import msgpack
import torch
from torch import Tensor
from torch.multiprocessing import reductions

from splitserve.kv_transfer.pool_memory import PoolHandle, Region, end_to_end, neighbour_runs
from splitserve.kv_transfer.resharding import Piece, Stripes

CopyBlocks = Callable[[Tensor, Tensor, Tensor, Tensor], None]
"""`target[target_ids] = source[source_ids]` in one launch. Takes source, source_ids, target, target_ids."""

_STAGING_BYTES = 32 << 20


class DevicePool:
    """A `PoolMemory`. Peers on this host reach it by CUDA IPC, and others through pinned host memory."""

    shareable = True

    def __init__(self, blocks: int, block_bytes: int, device: torch.device, copy_blocks: CopyBlocks) -> None:
        self.blocks = blocks
        self.block_bytes = block_bytes
        self.rows = torch.empty(blocks + 1, block_bytes, dtype=torch.uint8, device=device)
        self.for_runner = self.rows[:blocks].view(-1)
        self._copy_blocks = copy_blocks
        self._threads = threading.local()
        next(self.outgoing([blocks]))  # compiles the copy now, rather than while a link is being timed

    def share(self) -> PoolHandle:
        with _as_os_error("CUDA IPC cannot export the pool"), self._own_stream():
            # What follows the classes and the shape is the allocation's handle, as plain values.
            allocation = reductions.reduce_tensor(self.rows)[1][6:]
        return PoolHandle(msgpack.packb([*self.rows.shape, self.rows.storage_offset(), *allocation]), [])

    def open_peer(self, handle: PoolHandle) -> "PeerDevicePool":
        for descriptor in handle.descriptors:
            os.close(descriptor)
        with _as_os_error("CUDA IPC cannot open the receiver's pool"), self._own_stream():
            count, width, offset, *allocation = msgpack.unpackb(handle.data)
            layout = (torch.Size([count, width]), (width, 1), offset)
            rows = reductions.rebuild_cuda_tensor(
                Tensor, *layout, torch.UntypedStorage, torch.uint8, *allocation
            )
        return PeerDevicePool(self, rows)

    def region(self) -> Region:
        with self._own_stream():  # gives this thread the pool's card, which UCX takes from it
            gpu = self.rows.device.index if self.rows.is_cuda else None
            return Region(self.rows.data_ptr(), self.rows.numel(), gpu, self.rows)

    def outgoing(self, blocks: list[int], stripes: Sequence[Stripes] = ()) -> Iterator[memoryview]:
        """Blocks are gathered on the device, so that each batch crosses to the host in one copy."""
        at_once = max(_STAGING_BYTES // self.block_bytes, 1)
        for first in range(0, len(blocks), at_once):
            batch = blocks[first : first + at_once]
            # Fresh each time, because a frame may still be queued. Torch keeps pinned memory for reuse.
            staging = self._staging(len(batch), stripes)
            with self._own_stream():
                gathered = self.rows.new_empty(len(batch), self.block_bytes)
                self._scatter(batch, gathered, list(range(len(batch))))
                if stripes:
                    gathered = torch.cat([_view(gathered, each).flatten(1) for each in stripes], 1)
                staging.copy_(gathered, non_blocking=True)
            yield from (row.data for row in staging.numpy())

    @contextlib.contextmanager
    def incoming(self, block: int, stripes: Sequence[Stripes] = ()) -> Iterator[memoryview]:
        staging = self._staging(1, stripes)[0]
        yield staging.numpy().data
        with self._own_stream():
            for own, place in end_to_end(stripes or [Stripes(0, self.block_bytes)]):
                _view(self.rows[block], own).copy_(_view(staging, place), non_blocking=True)

    def copy_to(
        self, sources: list[int], peer_rows: Tensor, targets: list[int], pieces: Sequence[Piece] = ()
    ) -> None:
        with self._own_stream():
            if peer_rows.device == self.rows.device and not pieces:
                self._scatter(sources, peer_rows, targets)
                return
            # Between cards the copy engines do it, which takes no compute from the steps.
            for source, target in neighbour_runs(sources, targets):
                ours, theirs = self.rows[source], peer_rows[target]
                for piece in pieces:
                    _view(theirs, piece.target).copy_(_view(ours, piece.source), non_blocking=True)
                if not pieces:
                    theirs.copy_(ours, non_blocking=True)

    def close(self) -> None:
        del self.rows, self.for_runner

    def _scatter(self, sources: list[int], rows: Tensor, targets: list[int]) -> None:
        source_ids, target_ids = (self.rows.new_tensor(ids, dtype=torch.int32) for ids in (sources, targets))
        self._copy_blocks(self.rows, source_ids, rows, target_ids)

    def _staging(self, blocks: int, stripes: Sequence[Stripes]) -> Tensor:
        width = sum(each.total for each in stripes) or self.block_bytes
        with self._own_stream():
            return torch.empty(blocks, width, dtype=torch.uint8, pin_memory=self.rows.is_cuda)

    @contextlib.contextmanager
    def _own_stream(self) -> Iterator[None]:
        """Run the body's work on this thread's stream, and wait for it."""
        if not self.rows.is_cuda:
            yield
            return
        if not hasattr(self._threads, "stream"):
            torch.cuda.set_device(self.rows.device)  # a new thread starts on the first card
            self._threads.stream = torch.cuda.Stream(self.rows.device)
        with torch.cuda.stream(self._threads.stream):
            yield
        self._threads.stream.synchronize()


class PeerDevicePool:
    def __init__(self, local: DevicePool, rows: Tensor) -> None:
        self._local = local
        self._rows = rows
        self.blocks, self.block_bytes = len(rows) - 1, rows.shape[1]

    def copy(self, sources: list[int], targets: list[int], pieces: Sequence[Piece] = ()) -> None:
        self._local.copy_to(sources, self._rows, targets, pieces)

    def prepare(self, targets: list[int]) -> None:
        """Device memory is all there from the start."""

    def close(self) -> None:
        del self._rows  # closes the handle, which would otherwise keep a dead node's memory


def _view(rows: Tensor, stripes: Stripes) -> Tensor:
    """[..., repeat, byte] of one block or several."""
    return rows[..., stripes.offset : stripes.end].unfold(-1, stripes.size, stripes.stride or stripes.size)


@contextlib.contextmanager
def _as_os_error(what: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError, TypeError) as error:
        raise OSError(f"{what} ({error}); --transport zmq does not need it") from error
