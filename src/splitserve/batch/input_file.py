"""Reads a batch's input. A bad line becomes a request with an error, and harms no other."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple, TextIO

from splitserve.errors import SetupError
from splitserve.text_file import is_garbled, open_text

ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages")
LONGEST_LINE = 32 * 2**20
"""In characters. Well above the server's limit on a body."""
LONGEST_CUSTOM_ID = 1024

_DOCUMENT_START = re.compile(r"\[\s*(\{|$)|\{$")


class BatchError(NamedTuple):
    code: str
    message: str


class BatchRequest(NamedTuple):
    line: int
    custom_id: str | None
    url: str
    body: bytes
    """Compact JSON; or with an error, whatever tells this line from others."""
    error: BatchError | None = None


def read_requests(path: str) -> Iterator[BatchRequest]:
    try:
        with open_text(path) as file:
            first = True
            for number, (line, whole) in enumerate(_lines(file), 1):
                # Files that were joined with `cat` have a byte-order mark at each seam.
                text = line.strip().lstrip("\ufeff")
                if first and _DOCUMENT_START.match(text):
                    raise SetupError(
                        f"{path} is a JSON array or is indented, and a batch has one request on each line. "
                        "`jq -c '.[]'` converts an array, and `jq -c .` indented requests."
                    )
                first = first and not text
                if not whole:
                    reason = f"it is longer than the limit of {LONGEST_LINE:,} characters."
                    yield _unreadable(number, text, BatchError("line_too_long", reason))
                elif text:
                    yield _parse_line(number, text)
    except OSError as error:
        advice = " Download it first." if path.startswith(("http://", "https://")) else ""
        raise SetupError(f"Cannot read {path}: {error.strerror}.{advice}") from None
    except UnicodeError:
        raise SetupError(f"{path} is not text, or is cut short. Save it as UTF-8.") from None


def _lines(file: TextIO) -> Iterator[tuple[str, bool]]:
    """Each line, or its beginning, and whether that is all of it."""
    while line := file.readline(LONGEST_LINE + 1):
        rest = line
        while len(rest) > LONGEST_LINE and not rest.endswith("\n"):
            rest = file.readline(LONGEST_LINE + 1)
        yield line, rest is line


def _parse_line(number: int, text: str) -> BatchRequest:
    if is_garbled(text):
        reason = "it is not UTF-8. Save the file as UTF-8."
        return _unreadable(number, text, BatchError("invalid_encoding", reason))
    try:
        request = json.loads(text)
        if not isinstance(request, dict):
            raise ValueError("expected one object on each line")
        body = _compact(request.get("body"))
    except (ValueError, RecursionError) as error:
        cause = f"{error.msg}, column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        reason = f"it is not a JSON object: {cause}."
        return _unreadable(number, text, BatchError("invalid_json_line", reason))
    custom_id = request.get("custom_id")
    if not isinstance(custom_id, str) or not 0 < len(custom_id) <= LONGEST_CUSTOM_ID:
        reason = f"'custom_id' must be a string of 1 to {LONGEST_CUSTOM_ID} characters."
        return BatchRequest(number, None, "", _compact(request), BatchError("invalid_custom_id", reason))
    if invalid := _error_of(request):
        return BatchRequest(number, custom_id, "", _compact(request), invalid)
    return BatchRequest(number, custom_id, request["url"], body)


def _error_of(request: dict[str, Any]) -> BatchError | None:
    if request.get("method") not in ("POST", "post", None):
        return BatchError("invalid_method", "'method' must be POST.")
    if request.get("url") not in ROUTES:
        return BatchError("invalid_url", f"'url' must be one of {', '.join(ROUTES)}.")
    if not isinstance(request.get("body"), dict):
        return BatchError("invalid_body", "'body' must be an object.")
    if request["body"].get("stream"):
        return BatchError("streaming_unsupported", "a batch cannot stream. Remove 'stream'.")
    try:
        json.dumps(request["body"], allow_nan=False)
    except ValueError:  # The server would name only a column, and not one of this file's.
        return BatchError("invalid_body", "'body' holds NaN or Infinity, which JSON does not allow.")
    return None


def _unreadable(number: int, text: str, error: BatchError) -> BatchRequest:
    return BatchRequest(number, None, "", text[:4096].encode(errors="backslashreplace"), error)


def _compact(value: Any) -> bytes:
    """Half of a surrogate pair keeps its JSON escape, for the server to judge."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).encode(errors="backslashreplace")
