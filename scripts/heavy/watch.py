"""What a heavy request does to the rest of the server: a neighbour's pauses, and each process's memory."""

import contextlib
import multiprocessing
import re
import threading
import time
from collections.abc import Generator, Iterator
from itertools import islice, pairwise
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from splitserve.client import connection
from splitserve.launch.local_server import LocalServer

PLAIN: dict[str, Any] = {"ignore_eos": True}
GUIDED: dict[str, Any] = {"guided_regex": "[a-z ]{1,}", "logit_bias": {"0": -100, "2": -100}}

_TOKENS, _TOKENS_BETWEEN_LOOKS = 30_000, 16


class Pauses(NamedTuple):
    longest_s: float
    tokens_per_s: float


class Neighbour:
    """A live stream, read in a process of its own. If it ends, another takes its place.

    The wait for that one's first token is a pause too.
    """

    def __init__(self, url: str, fields: dict[str, Any]) -> None:
        self._pipe, theirs = multiprocessing.Pipe()
        context = multiprocessing.get_context("forkserver")
        self._process = context.Process(target=_follow, args=(url, fields, theirs), daemon=True)
        self._process.start()
        theirs.close()
        self._pipe.recv()

    def finish(self) -> Pauses:
        """Raises `EOFError` if the stream failed."""
        self._pipe.send(None)
        pauses = self._pipe.recv()
        self._process.join()
        return pauses


def _follow(url: str, fields: dict[str, Any], pipe: Connection) -> None:
    with contextlib.closing(_token_times(url, fields)) as arriving:
        times = list(islice(arriving, 3))[-1:]  # the handoff is behind it
        pipe.send(None)
        while len(times) == 1 or not pipe.poll():
            times += islice(arriving, _TOKENS_BETWEEN_LOOKS)
    longest_s = max(later - earlier for earlier, later in pairwise(times))
    pipe.send(Pauses(longest_s, (len(times) - 1) / (times[-1] - times[0])))


def _token_times(url: str, fields: dict[str, Any]) -> Generator[float, None, None]:
    body = {"prompt": "Once", "max_tokens": _TOKENS, "stream": True} | fields
    while True:
        for _ in connection.Connection(url).events("/v1/completions", body):
            yield time.monotonic()


class Memory:
    """How far each process's peak has been above its size at the start. A new process started at 0."""

    def __init__(self, server: LocalServer) -> None:
        self._server = server
        self._first = {process.pid: process.memory_info().rss for process in self._server.processes()}
        self.growth = 0

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        for process in self._server.processes():
            with contextlib.suppress(OSError):
                Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # which resets its peak
        self.growth, done = 0, threading.Event()

        def sample() -> None:
            while not done.wait(0.2):
                self._sample()

        thread = threading.Thread(target=sample, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()
            self._sample()

    def _sample(self) -> None:
        for process in self._server.processes():
            with contextlib.suppress(OSError):
                if peak := re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
                    self.growth = max(self.growth, 1024 * int(peak[1]) - self._first.get(process.pid, 0))
