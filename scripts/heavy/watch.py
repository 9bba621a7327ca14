"""What a heavy request does to the rest of the server: a neighbour's pauses, and each process's memory."""

import contextlib
import http.client
import json
import multiprocessing
import re
import threading
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import psutil

PLAIN: dict[str, Any] = {"ignore_eos": True}
GUIDED: dict[str, Any] = {"guided_regex": "[a-z ]{1,}", "logit_bias": {"0": -100, "2": -100}}

_TOKENS = 30_000


class Pauses(NamedTuple):
    longest_s: float
    tokens_per_s: float


class Neighbour:
    """A live stream, read in a process of its own. If it ends, another takes its place."""

    def __init__(self, port: int, fields: dict[str, Any]) -> None:
        self._pipe, theirs = multiprocessing.Pipe()
        context = multiprocessing.get_context("forkserver")
        self._process = context.Process(target=_follow, args=(port, fields, theirs), daemon=True)
        self._process.start()
        theirs.close()
        self._pipe.recv()

    def finish(self) -> Pauses:
        """Raises `EOFError` if the stream failed."""
        self._pipe.send(None)
        pauses = Pauses(*self._pipe.recv())
        self._process.join()
        return pauses


def _follow(port: int, fields: dict[str, Any], pipe: Connection) -> None:
    body = json.dumps({"prompt": "Once", "max_tokens": _TOKENS, "stream": True} | fields)
    began, tokens, longest_s, look_at = 0.0, 0, 0.0, 0.0
    while True:
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as link:
            link.request("POST", "/v1/completions", body)
            last = None
            for line in link.getresponse():
                if b'"error"' in line[:20]:
                    raise RuntimeError(line.decode())
                if not line.startswith(b"data: {"):
                    continue
                now, tokens = time.monotonic(), tokens + 1
                if tokens == 3:  # the handoff is behind it
                    began = now
                    pipe.send(None)
                elif began and last:
                    longest_s = max(longest_s, now - last)
                last = now
                if began and now > look_at:
                    look_at = now + 0.05
                    if pipe.poll():
                        pipe.send((longest_s, tokens / max(now - began, 1e-9)))
                        return


class Memory:
    """How far each process's peak has been above its size at the start. A new process started at 0."""

    def __init__(self, server: psutil.Process) -> None:
        self._server = server
        self._first = {process.pid: process.memory_info().rss for process in self._processes()}
        self.growth = 0

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        for process in self._processes():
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

    def _processes(self) -> list[psutil.Process]:
        return [self._server, *self._server.children(recursive=True)]

    def _sample(self) -> None:
        for process in self._processes():
            with contextlib.suppress(OSError):
                if peak := re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
                    self.growth = max(self.growth, 1024 * int(peak[1]) - self._first.get(process.pid, 0))
