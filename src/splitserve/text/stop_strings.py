"""Finding stop strings in text that arrives in pieces."""

from bisect import bisect_right


class StopMatcher:
    """Passes text through, holding back only an ending that may yet grow into a stop string.

    The stop that ends first wins, and the longest of those that end together. Unlike "the one that starts
    first", that does not depend on where the text was cut into pieces.
    """

    __slots__ = ("_held", "_include_stop", "_stops", "matched")

    def __init__(self, stops: tuple[str, ...], *, include_stop: bool) -> None:
        self._stops = tuple(sorted(stops))
        self._include_stop = include_stop
        self._held = ""
        self.matched: str | None = None

    def push(self, piece: str, *, armed: bool = True) -> str:
        """The text that is now safe to show. A stop that ends in a piece that is not `armed` is just text."""
        text = self._held + piece
        if armed and (match := self._first_match(text)):
            end, start = match
            self.matched = text[start:end]
            self._held = ""
            return text[: end if self._include_stop else start]
        safe = self._start_of_partial(text)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """At the end of the text: what was held back in vain."""
        held, self._held = self._held, ""
        return held

    def _first_match(self, text: str) -> tuple[int, int] | None:
        """The end and start of the winning stop, among those that end beyond the held text."""
        for end in range(len(self._held) + 1, len(text) + 1):
            if text.endswith(self._stops, 0, end):
                return end, end - max(len(stop) for stop in self._stops if text.endswith(stop, 0, end))
        return None

    def _start_of_partial(self, text: str) -> int:
        """A start that fails is passed on and never tried again, so a character costs one search in all."""
        for start in range(len(text)):
            ending = text[start:]
            index = bisect_right(self._stops, ending)
            if index < len(self._stops) and self._stops[index].startswith(ending):
                return start
        return len(text)


def start_of_partial(text: str, stop: str) -> int:
    """Where the longest ending of `text` that is an unfinished `stop` starts, or `len(text)`."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0:
        if stop.startswith(text[start:]):
            return start
        start = text.find(stop[0], start + 1)
    return len(text)
