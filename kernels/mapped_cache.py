"""Large results kept on disk and mapped, so that every process on a host reads the same pages.

An entry is its content, then a checksum of its name and content. It appears by a rename and is never changed,
so a process that has mapped it is unaffected when it is replaced or evicted.
"""

import contextlib
import errno
import fcntl
import mmap
import os
import shutil
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

from splitserve.kernels.disk_cache import DRAFT_SUFFIX, entry_path, replacing

Write = Callable[[bytes | memoryview], None]

KEPT_BYTES = 8 << 30
"""How much the entries other than the newest may take. Those that were used longest ago go first."""

_LEAST_ENTRY_BYTES = 16 << 20  # what a small entry counts as, which bounds their number too
_SPARE_DISK_BYTES = 64 << 20
_HUGE_PAGE_BYTES = 2 << 20
_CHECKSUM_BYTES = 4


def mapped(
    kind: str,
    key: str,
    make: Callable[[Write], None],
    *,
    kept_bytes: int = KEPT_BYTES,
    patience_s: float = 600.0,
) -> memoryview:
    """Map what `make` wrote for this key, calling it if no process has. `key` must name all it depends on.

    Raises `OSError` if there is no sound entry and none can be written, or if another process has been
    writing for more than `patience_s`.
    """
    path = entry_path(kind, key)
    with contextlib.suppress(OSError):
        return _map(path)
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with _only_writer(path.parent, patience_s):
        with contextlib.suppress(OSError):
            return _map(path)
        path.unlink(missing_ok=True)
        _evict(path.parent, kept_bytes)
        _write(path, make)
        return _map(path)


def _map(path: Path) -> memoryview:
    with path.open("rb") as file:
        if os.fstat(file.fileno()).st_size <= _CHECKSUM_BYTES:
            raise OSError(errno.EIO, "the entry is cut short", str(path))
        # Copy-on-write, because torch has no read-only tensors. Pages that are only read stay shared.
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    with contextlib.suppress(OSError, AttributeError):  # not every system has huge pages
        mapping.madvise(mmap.MADV_HUGEPAGE)
    # Checking the content also faults every page in, so that the first step waits for none.
    content = memoryview(mapping)[:-_CHECKSUM_BYTES]
    if zlib.crc32(content, zlib.crc32(path.name.encode())) != int.from_bytes(mapping[-_CHECKSUM_BYTES:]):
        raise OSError(errno.EIO, "the entry is damaged", str(path))
    with contextlib.suppress(OSError):
        os.utime(path)
    return content


@contextlib.contextmanager
def _only_writer(folder: Path, patience_s: float) -> Iterator[None]:
    """Lock the folder itself: that leaves no file behind, and ends when its holder dies."""
    descriptor, deadline = os.open(folder, os.O_RDONLY), time.monotonic() + patience_s
    try:
        while True:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            if time.monotonic() >= deadline:
                raise TimeoutError(errno.ETIMEDOUT, "another process is still writing", str(folder))
            time.sleep(0.05)
        yield
    finally:
        os.close(descriptor)


def _evict(folder: Path, kept_bytes: int) -> None:
    """Call it with the lock held, when any draft is one whose writer died."""
    files = [(file.stat(), file) for file in folder.iterdir() if file.is_file()]
    for status, file in sorted(files, key=lambda pair: -pair[0].st_mtime_ns):
        size = max(status.st_size, _LEAST_ENTRY_BYTES)
        if file.suffix == DRAFT_SUFFIX or size > kept_bytes:
            file.unlink(missing_ok=True)
        else:
            kept_bytes -= size


def _write(path: Path, make: Callable[[Write], None]) -> None:
    """In whole, aligned huge pages, because the page cache takes its page sizes from the writes."""
    checksum, pending = zlib.crc32(path.name.encode()), bytearray()

    def write(data: bytes | memoryview) -> None:
        nonlocal checksum, pending
        checksum = zlib.crc32(data, checksum)
        pending += data
        if whole := len(pending) // _HUGE_PAGE_BYTES * _HUGE_PAGE_BYTES:
            if shutil.disk_usage(path.parent).free < whole + _SPARE_DISK_BYTES:
                raise OSError(errno.ENOSPC, "the disk is nearly full", str(path.parent))
            file.write(memoryview(pending)[:whole])
            pending = pending[whole:]

    with replacing(path) as file:
        make(write)
        file.write(pending + checksum.to_bytes(_CHECKSUM_BYTES))
