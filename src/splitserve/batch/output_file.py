"""A batch's output, which is also the record from which an interrupted run resumes.

A line's `id` is batch_req_v1_MODEL_KEY: the format's version, a digest of the model's name, and the request's
key. So each line shows by itself whether it answers this input. Its `provenance`, which earlier releases did
not write, shows what answered it.
"""

import codecs
import contextlib
import fcntl
import hashlib
import json
import os
import shutil
import time
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from splitserve.batch.index import BatchIndex, ByteRange
from splitserve.batch.input_file import BatchError, BatchRequest
from splitserve.batch.provenance import Provenance, changes
from splitserve.client.terminal import printable
from splitserve.errors import SetupError

_FORMAT = "batch_req_v1_"
_SYNC_S = 5.0
ELSEWHERE = "Name another file with -o, or pass --overwrite."


class Outcome(NamedTuple):
    response: dict[str, Any] | None
    error: BatchError | None
    provenance: Provenance | None = None


class OutputFile:
    def __init__(self, path: str, index: BatchIndex, model: str) -> None:
        self._name, self._path, self._index = path, Path(os.path.realpath(path)), index
        self._prefix = f"{_FORMAT}{hashlib.sha256(ascii(model).encode()).hexdigest()[:8]}_"
        self._synced_at = time.monotonic()
        self.provenance: Provenance = {}
        """Of the results that are kept."""
        self.unattributed = 0
        """How many of them have a response, and no provenance."""
        self._end, self._ended, self._dropped = 0, True, False
        if os.path.exists(path) and not os.path.isfile(path):
            raise SetupError(f"Cannot write {path}: the output must be a regular file.")
        with self._writing():
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._file = self._locked(self._path)

    def clear(self) -> None:
        with self._writing():
            self._file.truncate(0)

    def read(self, *, keep_failed: bool) -> None:
        """Record the results that the file holds, and change nothing."""
        self._end, self._ended, self._dropped, self.unattributed = 0, True, False, 0
        with self._writing():
            self._file.seek(0)
            for number, line in enumerate(self._file, 1):
                text = line.removeprefix(codecs.BOM_UTF8).strip()
                result = _parse(text)
                if result is None and not line.endswith(b"\n") and self._is_torn(text):
                    break
                if text:
                    extent = ByteRange(self._end, len(line))
                    self._dropped |= not self._adopt(number, result, extent, keep_failed)
                self._end, self._ended = self._end + len(line), line.endswith(b"\n")

    def resume(self) -> None:
        """Remove what `read` did not keep. Call it once the results have proved to be this batch's."""
        with self._writing():
            if self._end < self._file.seek(0, os.SEEK_END):
                self._file.truncate(self._end)
            if not self._ended:
                self._file.write(b"\n")
                self._file.flush()
            if self._dropped:
                self._rewrite()
                self._index.forget_results()
                self.read(keep_failed=True)

    def write(self, key: str, request: BatchRequest, outcome: Outcome) -> None:
        response, error, provenance = outcome
        result = {
            "id": self._prefix + key,
            "custom_id": request.custom_id,
            "response": response,
            "error": error and {"code": error.code, "message": f"Line {request.line}: {error.message}"},
            **({"provenance": provenance} if provenance else {}),
        }
        line = json.dumps(result, separators=(",", ":")).encode() + b"\n"
        with self._writing():
            start = self._file.seek(0, os.SEEK_END)
            self._file.write(line)
            self._file.flush()
            if time.monotonic() > self._synced_at + _SYNC_S:
                os.fsync(self._file.fileno())
                self._synced_at = time.monotonic()
        self._index.record(request.line, ByteRange(start, len(line)), failed=error is not None)

    def finish(self) -> None:
        """Put the results in the input's order."""
        with self._writing():
            if any(later.start < earlier.start for earlier, later in pairwise(self._index.byte_ranges())):
                self._rewrite()
            os.fsync(self._file.fileno())

    def close(self) -> None:
        with contextlib.suppress(OSError):  # only what a failed write left, which has been reported
            self._file.close()

    def _adopt(
        self, number: int, result: dict[str, Any] | None, extent: ByteRange, keep_failed: bool
    ) -> bool:
        """Whether the line stays."""
        place = f"{self._name}, line {number}"
        if result is None or not result["id"].startswith(_FORMAT):
            raise SetupError(f"{place} is not a result that this Splitserve wrote. {ELSEWHERE}")
        if not result["id"].startswith(self._prefix):
            raise SetupError(f"{place} is from another model. {ELSEWHERE}")
        failed = result.get("error") is not None
        if failed and not keep_failed:
            return False
        line = self._index.line_of(result["id"].removeprefix(self._prefix))
        if line is None:
            mended = " If you have mended the lines that failed, pass --retry-failed." if failed else ""
            raise SetupError(f"{place} answers a request that the input does not hold. {ELSEWHERE}{mended}")
        if isinstance(provenance := result.get("provenance"), dict):
            if changed := changes(self.provenance, provenance):
                raise SetupError(f"{place} differs from the lines above in {printable(changed)}. {ELSEWHERE}")
            self.provenance |= provenance
        else:
            self.unattributed += result.get("response") is not None
        return self._index.record(line, extent, failed=failed)

    def _is_torn(self, text: bytes) -> bool:
        """Whether it is the beginning of a line of ours. A power cut can also leave zeros."""
        text, opening = text.rstrip(b"\0"), b'{"id":"' + self._prefix.encode()
        return text.isascii() and (text.startswith(opening) or opening.startswith(text))

    def _rewrite(self) -> None:
        """Replace the file, in one step, by the results that the index holds."""
        draft_path = self._path.with_name(f".{self._path.name}.sorting")
        draft_path.unlink(missing_ok=True)
        draft = self._locked(draft_path, exclusive=True)
        try:
            shutil.copymode(self._path, draft_path)
            for start, size in self._index.byte_ranges():
                line = os.pread(self._file.fileno(), size, start)
                draft.write(line.removeprefix(codecs.BOM_UTF8).strip() + b"\n")
            draft.flush()
            os.fsync(draft.fileno())
            draft_path.replace(self._path)
            self._file, draft = draft, self._file
        finally:
            draft_path.unlink(missing_ok=True)
            draft.close()

    def _locked(self, path: Path, *, exclusive: bool = False) -> BinaryIO:
        flags = os.O_EXCL if exclusive else 0
        file = open(path, "a+b", opener=lambda name, usual: os.open(name, usual | flags, 0o666))  # noqa: SIM115
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # Another run may have replaced the file between the opening and the lock.
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                return file
        except BlockingIOError:
            pass
        file.close()
        raise SetupError(f"Another run-batch is writing {self._name}.")

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise SetupError(f"Cannot write {self._name}: {error.strerror}.") from None


def _parse(text: bytes) -> dict[str, Any] | None:
    try:
        result = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return result if isinstance(result, dict) and isinstance(result.get("id"), str) else None
