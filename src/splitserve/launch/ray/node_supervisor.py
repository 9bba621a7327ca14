"""Keeps one node's process running on its host, as the launcher's supervisor does on its own."""

import asyncio
import contextlib
import queue
import select
import socket
import subprocess
import threading
import time
from typing import IO, Literal

import aiohttp

from splitserve.launch.child import Child
from splitserve.launch.listeners import plain_url
from splitserve.node.health import LIVE
from splitserve.node.spec import NodeSpec

Kind = Literal["output", "error", "restarting", "drained"]
Event = tuple[Kind, str]

_PROBE_S = 1.0
_EXIT_S = 5.0
"""A process that has left the cluster answers no probe while it exits."""
_MOST_UNREAD_EVENTS = 10_000
_LONGEST_LINE_BYTES = 1 << 14


class NodeSupervisor:
    """The coordinator can have only its own host's silent nodes killed, so this watches the node's probes."""

    def __init__(self, spec: NodeSpec, node_timeout_s: float) -> None:
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._most_unanswered = (node_timeout_s + _EXIT_S) / _PROBE_S
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._child = Child(
            spec.model_copy(update={"probe_fd": self._listener.fileno()}), stderr=subprocess.PIPE
        )
        self._thread = threading.Thread(target=self._supervise, name="supervisor", daemon=True)
        self._thread.start()

    def events(self, wait_s: float) -> list[Event]:
        """What has happened since the last call."""
        events: list[Event] = []
        with contextlib.suppress(queue.Empty):
            while len(events) < _MOST_UNREAD_EVENTS:
                events.append(self._events.get(block=not events, timeout=wait_s))
        if events or self._thread.is_alive():
            return events
        if self._child.process.returncode == 0:
            return [("drained", "")]  # the answer that said so may have been lost
        raise RuntimeError(f"nothing supervises {self._child.name} any more")

    def _supervise(self) -> None:
        child = self._child
        with self._listener:
            while True:
                relay = threading.Thread(target=self._relay, args=(child.process.stderr,), daemon=True)
                relay.start()
                errors = self._watch()
                ending = child.reap()
                relay.join(_PROBE_S)  # a traceback comes before the error that ends `serve`
                if child.process.returncode == 0:
                    self._events.put(("drained", ""))
                    return
                self._events.put(("error", errors[0] if errors else f"it {ending}."))
                time.sleep(wait_s := child.schedule_restart())
                self._events.put(("restarting", f"{wait_s:g}"))
                child.start()

    def _watch(self) -> list[str]:
        """Until the process ends. Returns the errors that it told of."""
        child = self._child
        errors: list[str] = []
        # Silence is counted in probes and not in time, in case the whole host was paused.
        loaded, unanswered = False, 0
        while True:
            if select.select([child.link], [], [], 0 if unanswered else _PROBE_S)[0]:
                if (messages := child.receive()) is None:
                    return errors
                for kind, detail in messages:
                    if kind == "error":
                        errors.append(detail)
                    elif kind == "restart_with":
                        loaded = True
                continue
            if not loaded:
                continue
            passed = asyncio.run(self._probe())
            unanswered = unanswered + 1 if passed is None else 0
            if passed is False or unanswered > self._most_unanswered:
                child.kill_as_silent()

    async def _probe(self) -> bool | None:
        """None, after a whole `_PROBE_S`, if there is no answer."""
        deadline, url = time.monotonic() + _PROBE_S, plain_url(self._listener) + LIVE
        try:
            async with aiohttp.request("GET", url, timeout=aiohttp.ClientTimeout(_PROBE_S)) as response:
                return response.ok
        except (aiohttp.ClientError, TimeoutError):
            await asyncio.sleep(deadline - time.monotonic())
            return None

    def _relay(self, output: IO[bytes]) -> None:
        with output:
            while line := output.readline(_LONGEST_LINE_BYTES):
                if self._events.qsize() < _MOST_UNREAD_EVENTS:  # a node never waits for its log
                    self._events.put(("output", line.decode(errors="replace").rstrip("\n")))
