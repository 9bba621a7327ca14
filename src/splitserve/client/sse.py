"""Reads server-sent events, as OpenAI-compatible servers write them: one `data:` line an event."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

DONE = b"[DONE]"


class EventReader:
    """Takes a stream in chunks that may end anywhere, and gives the data of each event."""

    def __init__(self) -> None:
        self._unread = b""

    def feed(self, chunk: bytes) -> list[bytes]:
        lines = (self._unread + chunk).split(b"\n")
        self._unread, events = lines.pop(), []
        for line in lines:
            if line[:5] == b"data:":
                if data := line[5:].strip():
                    events.append(data)
            elif line and line.startswith(b"error:"):  # llama.cpp's older spelling
                message = line[6:].strip().decode(errors="replace")
                events.append(json.dumps({"error": message or "no reason given"}).encode())
        return events

    def finish(self) -> list[bytes]:
        """The last event, if all that it lacks is its newline."""
        return self.feed(b"\n") if self._unread.rstrip().endswith((b"}", DONE)) else []


def read_events(chunks: Iterable[bytes]) -> Iterator[bytes]:
    reader = EventReader()
    for chunk in chunks:
        yield from reader.feed(chunk)
    yield from reader.finish()


def json_events(body: bytes) -> list[Any]:
    """The events of a whole stream, parsed, without its `[DONE]`."""
    return [json.loads(data) for data in read_events([body]) if data != DONE]
