"""What SIGTERM and SIGINT mean to a process that holds requests."""

import asyncio
import logging
import signal

log = logging.getLogger(__name__)


def watch_signals(timeout_s: float) -> tuple[asyncio.Event, asyncio.Event]:
    """The `stop` and `closing` of `serve_api`."""
    loop, stop, closing = asyncio.get_running_loop(), asyncio.Event(), asyncio.Event()

    def on_sigterm() -> None:
        if closing.is_set():
            stop.set()
        else:
            log.info("shutting down: live requests have %g s to finish. Signal again to stop now.", timeout_s)
            closing.set()
            loop.call_later(timeout_s, stop.set)

    loop.add_signal_handler(signal.SIGTERM, on_sigterm)
    loop.add_signal_handler(signal.SIGINT, stop.set)
    return stop, closing


def ignore_signals() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
