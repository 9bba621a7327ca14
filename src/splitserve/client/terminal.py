"""Text that is safe to print. It is apart from the HTTP client, which `simulate` and `plan` need not load."""

import unicodedata


def printable(text: str) -> str:
    """Drop control characters, with which text from a server could drive the terminal."""
    return "".join(c for c in text if c in "\n\t" or unicodedata.category(c) not in ("Cc", "Cs"))
