"""Restarts the launcher's children when they fail, and decides when the launcher ends."""

import logging
import select
import signal
import time
from typing import Any

from paged_engine.core.errors import SetupError
from splitserve.launch.child import Child

log = logging.getLogger(__name__)

STOP_S = 3.0
"""How long the coordinator may take to exit, once its requests must end."""

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_LONGEST_WAIT_S = 0.5


def exit_on_signals() -> None:
    """Unwind to the clean-up, from a download as well as from the supervisor's wait."""

    def unwind(*_: object) -> None:
        ignore_signals()
        raise SystemExit(0)

    for number in _SIGNALS:
        signal.signal(number, unwind)


def ignore_signals() -> None:
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_IGN)


class Supervisor:
    def __init__(self, children: list[Child], shutdown_timeout_s: float) -> None:
        """The first child is the coordinator."""
        self._children = list(children)
        self._coordinator = children[0]
        self._shutdown_timeout_s = shutdown_timeout_s
        self._ready = False
        self._deadline: float | None = None

    def run(self) -> None:
        """Returns after a SIGTERM, once the coordinator has ended. Until then its requests need the nodes."""
        signal.signal(signal.SIGTERM, self._on_sigterm)
        while self._deadline is None or (self._coordinator.ready and time.monotonic() < self._deadline):
            running = {child.link: child for child in self._children if child.restart_at is None}
            waits_s = [c.restart_at - time.monotonic() for c in self._children if c.restart_at is not None]
            for link in select.select(list(running), [], [], max(min([_LONGEST_WAIT_S, *waits_s]), 0))[0]:
                self._hear(running[link])
            for child in self._children:
                if child.restart_at is not None and child.restart_at <= time.monotonic():
                    child.start()

    def _on_sigterm(self, *_: object) -> None:
        if self._deadline is not None or not self._coordinator.ready:
            ignore_signals()
            raise SystemExit(0)
        self._deadline = time.monotonic() + self._shutdown_timeout_s + STOP_S
        self._coordinator.process.terminate()

    def _hear(self, child: Child) -> None:
        news = child.read_news()
        if news is None:
            self._on_ended(child)
        for kind, detail in news or ():
            self._act(child, kind, detail)

    def _on_ended(self, child: Child) -> None:
        child.ready = False
        ending = f"{child.name} {child.reap()}"
        if not self._ready:
            raise SetupError(f"{ending} while starting.")
        if child is self._coordinator and self._deadline is not None:
            return
        if child is not self._coordinator and child.process.returncode == 0:
            log.info("%s has drained, and is not restarted", child.name)
            self._children.remove(child)
        else:
            log.warning("%s; restarting it in %g s", ending, child.schedule_restart())

    def _act(self, child: Child, kind: str, detail: Any) -> None:
        if kind == "ready":
            child.ready = True
            child.restart_flags = ["--min-nodes=1"]  # by then some may have drained
            if not self._ready:
                self._ready = True
                print(detail, flush=True)
        elif kind == "error":
            if not self._ready:
                raise SetupError(detail)
            log.error("%s: %s", child.name, detail)
        elif kind == "restart_with":
            child.restart_flags = detail
        elif kind == "silent_node":
            for node in self._children:
                if node.process.pid == detail:
                    node.kill_as_silent()
