"""Results that are slow to make, kept between runs. A missing, damaged or read-only cache only costs time."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

DRAFT_SUFFIX = ".part"
_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "splitserve"


def entry_path(kind: str, key: str) -> Path:
    return cache_folder() / kind / hashlib.sha256(os.fsencode(key)).hexdigest()[:32]


def source_digest(*patterns: str) -> str:
    """Of the files under `kernels/` that match, for a key that must change when they do."""
    files = [file for pattern in patterns for file in sorted(Path(__file__).parent.glob(pattern))]
    return hashlib.sha256(b"\0".join(file.read_bytes() for file in files)).hexdigest()[:16]


def cached(kind: str, key: str, make: Callable[[], bytes]) -> bytes:
    """Return what `make` returned for this key before, or call it. `key` must name all that it depends on."""
    path = entry_path(kind, key)
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:_DIGEST_BYTES] == _checksum(path, stored[_DIGEST_BYTES:]):
            return stored[_DIGEST_BYTES:]
    content = make()
    with contextlib.suppress(OSError), replacing(path) as file:
        file.write(_checksum(path, content) + content)
    return content


def _checksum(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).digest()


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole."""
    # Private, because some entries are machine code that this user's processes will run.
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(dir=path.parent, suffix=DRAFT_SUFFIX)
    try:
        with open(descriptor, "wb") as file:
            yield file
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)
