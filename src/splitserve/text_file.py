"""The one place where a file that a person has saved becomes text."""

import io
import json
import re
from typing import Any

_UNDECODED = re.compile("[\ud800-\udfff]")


def open_text(source: "str | io.BufferedReader[Any]", errors: str | None = None) -> io.TextIOWrapper:
    """UTF-8, UTF-16 or UTF-32, with or without a byte-order mark, and with any line ends.

    Without `errors`, most bytes that do not decode are kept for `is_garbled`, and spoil only their line.
    Raises `OSError`. Reading raises `UnicodeError` if UTF-16 or UTF-32 is cut within a character.
    """
    file = open(source, "rb") if isinstance(source, str) else source  # noqa: SIM115
    # This goes by the mark, or by the zero bytes of a first character in ASCII, so it suits more than JSON.
    # Statistical detectors take some short files of valid UTF-8 for UTF-16.
    encoding = json.detect_encoding(file.peek(4))
    keep = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
    return io.TextIOWrapper(file, encoding, errors or keep)


def is_garbled(text: str) -> bool:
    return not text.isascii() and _UNDECODED.search(text) is not None
