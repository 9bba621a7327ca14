"""The JSON of a tool call's arguments, as a model writes it."""

import json
import re
from typing import Any

from pydantic_core import from_json

_OF_NOTE = re.compile(
    r'["\x00-\x1f]|\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4}|(?P<unfinished>(?:u[0-9a-fA-F]{0,3})?\Z))?'
)


class JsonStringRepair:
    """Escapes what JSON forbids in a string, and has one meaning: a raw newline, or the `\\` of `\\d`.

    Valid JSON passes unchanged, and the result is the same however the text is cut.
    """

    def __init__(self) -> None:
        self._quoted = False
        self._held = ""

    def push(self, text: str, *, last: bool = False) -> str:
        text, self._held = self._held + text, ""
        return _OF_NOTE.sub(lambda match: self._mended(match, last), text)

    def _mended(self, match: re.Match[str], last: bool) -> str:
        found = match[0]
        if found == '"':
            self._quoted = not self._quoted
        elif not self._quoted:
            # Out here a backslash escapes nothing, so a quote after it opens a string.
            self._quoted = found == '\\"'
        elif match["unfinished"] is not None:
            self._held = "" if last else found
            return "\\" + found if last else ""
        elif len(found) == 1:
            return json.dumps(found)[1:-1]
        return found


def mended(text: str) -> str:
    return JsonStringRepair().push(text, last=True)


def decoded(text: str) -> Any:
    """None if it is not JSON."""
    try:
        return from_json(text, allow_inf_nan=False)
    except ValueError:
        return None


def is_runnable(arguments: str) -> bool:
    return isinstance(decoded(arguments), dict)
