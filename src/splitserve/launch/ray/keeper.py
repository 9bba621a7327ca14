"""Keeps one node's process running on its host, as the launcher's supervisor does on its own."""

import contextlib
import http.client
import os
import queue
import select
import socket
import threading
import time
from collections.abc import Iterator
from typing import Literal

from splitserve.launch.child import Child
from splitserve.node.health import LIVE

Kind = Literal["output", "error", "restarting", "drained"]
Event = tuple[Kind, str]

_PROBE_S = 1.0
_EXIT_S = 5.0
"""A process that has left the cluster answers no probe while it exits."""
_MOST_UNREAD_EVENTS = 10_000
_LONGEST_LINE_BYTES = 1 << 14


class Keeper:
    """The coordinator can have only its own host's silent nodes killed, so this watches the node's probes."""

    def __init__(
        self, name: str, arguments: list[str], node_timeout_s: float, module: str = "splitserve"
    ) -> None:
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._most_unanswered = (node_timeout_s + _EXIT_S) / _PROBE_S
        self._listener = socket.create_server(("127.0.0.1", 0))
        probes = self._listener.fileno()
        with self._relaying_output():
            self._child = Child(name, [*arguments, f"--probe-fd={probes}"], (probes,), module)
        self._thread = threading.Thread(target=self._keep, name="keeper", daemon=True)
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
        raise RuntimeError(f"nothing keeps {self._child.name} any more")

    def _keep(self) -> None:
        child = self._child
        with self._listener:
            while True:
                errors = self._watch()
                ending = child.reap()
                self._relay.join(_PROBE_S)  # a traceback comes before the error that ends `serve`
                if child.process.returncode == 0:
                    self._events.put(("drained", ""))
                    return
                self._events.put(("error", errors[0] if errors else f"it {ending}."))
                time.sleep(wait_s := child.schedule_restart())
                self._events.put(("restarting", f"{wait_s:g}"))
                with self._relaying_output():
                    child.start()

    def _watch(self) -> list[str]:
        """Until the process ends. Returns the errors that it told of."""
        child = self._child
        errors: list[str] = []
        # Silence is counted in probes and not in time, in case the whole host was paused.
        loaded, unanswered = False, 0
        while True:
            if select.select([child.link], [], [], 0 if unanswered else _PROBE_S)[0]:
                if (news := child.read_news()) is None:
                    return errors
                for kind, detail in news:
                    if kind == "error":
                        errors.append(detail)
                    elif kind == "restart_with":
                        child.restart_flags, loaded = detail, True
                continue
            if not loaded:
                continue
            passed = self._probe()
            unanswered = unanswered + 1 if passed is None else 0
            if passed is False or unanswered > self._most_unanswered:
                child.kill_as_silent()

    def _probe(self) -> bool | None:
        """None, after a whole `_PROBE_S`, if there is no answer."""
        deadline = time.monotonic() + _PROBE_S
        host, port = self._listener.getsockname()
        try:
            with contextlib.closing(http.client.HTTPConnection(host, port, timeout=_PROBE_S)) as connection:
                connection.request("GET", LIVE)
                return connection.getresponse().status == http.client.OK
        except (OSError, http.client.HTTPException):
            time.sleep(max(deadline - time.monotonic(), 0))
            return None

    @contextlib.contextmanager
    def _relaying_output(self) -> Iterator[None]:
        """What a child that starts within this writes to stderr becomes events."""
        reader, writer = os.pipe()
        self._relay = threading.Thread(target=self._read_output, args=(reader,), name="output", daemon=True)
        self._relay.start()
        own = os.dup(2)
        os.dup2(writer, 2)
        try:
            yield
        finally:
            os.dup2(own, 2)
            os.close(own)
            os.close(writer)

    def _read_output(self, reader: int) -> None:
        with open(reader, "rb") as output:
            while line := output.readline(_LONGEST_LINE_BYTES):
                if self._events.qsize() < _MOST_UNREAD_EVENTS:  # a node never waits for its log
                    self._events.put(("output", line.decode(errors="replace").rstrip("\n")))
