"""Ends a JSON number that has more digits than any double needs.

No schema can do that: between `minimum` and `maximum` a fraction may still go on for ever. So it is done to
the mask, which is only ever narrowed, and never to nothing.
"""

import re

import numpy as np
from llguidance import LLTokenizer
from numpy.typing import NDArray

# llguidance allows no exponent in a number that has a bound, so every double must fit when written out.
WHOLE_DIGITS = 309
DECIMAL_PLACES = 324
SIGNIFICANT_DIGITS = 40
"""Of a number with a fraction. A double needs 17, and SQL's decimals 38."""
EXPONENT_DIGITS = 3

_LOOK_BACK = WHOLE_DIGITS + DECIMAL_PLACES + 16
_NUMBER = re.compile(rb"-?(\d+)(?:\.(\d+))?(?:[eE][+-]?(\d+))?")
_OTHER_FOLLOWERS = b".eE,]} \t\r\n"


def end_long_number(
    tokenizer: LLTokenizer, tokens: list[int], words: NDArray[np.uint32], *, may_stop: bool
) -> None:
    """Take the digits out of the mask `words` if the output, `tokens`, ends in a full number."""
    if not tokenizer.decode_bytes(tokens[-1:])[-1:].isdigit():
        return
    if not _ends_in_full_number(tokenizer.decode_bytes(tokens[-_LOOK_BACK:])):
        return
    allowed = np.flatnonzero(np.unpackbits(words.view(np.uint8), bitorder="little"))
    digits = []
    for token_id in map(int, allowed):
        first = tokenizer.decode_bytes([token_id])[:1]
        if first.isdigit():
            digits.append(token_id)
        elif first not in _OTHER_FOLLOWERS:  # so this is a string, or free text
            return
    if may_stop or len(digits) < len(allowed):
        for token_id in digits:
            words[token_id // 32] &= ~np.uint32(1 << token_id % 32)


def _ends_in_full_number(text: bytes) -> bool:
    # With the quote, so that a string which starts like a number does not match.
    number = _NUMBER.fullmatch(text, len(text.rstrip(b'0123456789.eE+-"')))
    if number is None:
        return False
    whole, fraction, exponent = number.groups()
    if exponent is not None:
        return len(exponent) >= EXPONENT_DIGITS
    if fraction is not None:
        return len(fraction) >= DECIMAL_PLACES or len((whole + fraction).lstrip(b"0")) >= SIGNIFICANT_DIGITS
    return len(whole) >= WHOLE_DIGITS
