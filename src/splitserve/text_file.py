"""Opens a file that a person has saved, in whichever Unicode encoding and with whichever line ends."""

import codecs
import io
import re

_UNDECODED = re.compile("[\ud800-\udfff]")


def open_text(path: str) -> io.TextIOWrapper:
    """Most bytes that do not decode are kept for `is_garbled` to find, so that they spoil only their line.

    Raises `OSError`. Reading raises `UnicodeError` if UTF-16 or UTF-32 is cut within a character.
    """
    file = open(path, "rb")  # noqa: SIM115
    encoding = _encoding(file.peek(4)[:4])
    return io.TextIOWrapper(file, encoding, "surrogateescape" if encoding == "utf-8-sig" else "surrogatepass")


def is_garbled(text: str) -> bool:
    return not text.isascii() and _UNDECODED.search(text) is not None


def _encoding(start: bytes) -> str:
    if start in (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE):
        return "utf-32"
    if start[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        return "utf-16"
    # With no mark, a first character of ASCII gives UTF-16 away by its zero byte.
    return {0: "utf-16-be", 1: "utf-16-le"}.get(start.find(0), "utf-8-sig")
