"""What a heavy request does to the rest of the server: a neighbour's pauses, and each process's memory."""

import asyncio
import contextlib
import multiprocessing
import re
import threading
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp

from splitserve.client.sse import DONE, EventReader
from splitserve.launch.local_server import LocalServer

PLAIN: dict[str, Any] = {"ignore_eos": True}
GUIDED: dict[str, Any] = {"guided_regex": "[a-z ]{1,}", "logit_bias": {"0": -100, "2": -100}}

_TOKENS = 30_000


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
    pipe.send(asyncio.run(_pauses(url, fields, pipe)))


async def _pauses(url: str, fields: dict[str, Any], pipe: Connection) -> Pauses:
    body = {"prompt": "Once", "max_tokens": _TOKENS, "stream": True} | fields
    began, last, tokens, longest_s, look_at = 0.0, 0.0, 0, 0.0, 0.0
    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(sock_read=60)) as session:
        while True:
            reader = EventReader()
            async with session.post(f"{url}/v1/completions", json=body) as response:
                while chunk := await response.content.readany():
                    if not (events := [event for event in reader.feed(chunk) if event != DONE]):
                        continue
                    if b'"error"' in events[-1][:14]:
                        raise RuntimeError(events[-1].decode())
                    now, tokens = time.monotonic(), tokens + len(events)
                    if began:
                        longest_s = max(longest_s, now - last)
                    elif tokens >= 3:  # the handoff is behind it
                        began = now
                        pipe.send(None)
                    last = now
                    if began and now > look_at:
                        look_at = now + 0.05
                        if pipe.poll():
                            return Pauses(longest_s, tokens / max(now - began, 1e-9))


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
