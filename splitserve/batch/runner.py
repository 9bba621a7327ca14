"""One run of a batch, from its files to its count of failures."""

import asyncio
import contextlib
import os
import signal
import sqlite3
import sys
from collections.abc import Coroutine, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import uvloop
from tqdm import tqdm

from paged_engine.core.errors import SetupError
from splitserve.batch.input_file import Entry, read_entries
from splitserve.batch.ledger import Ledger
from splitserve.batch.options import BatchOptions
from splitserve.batch.output_file import Outcome, OutputFile
from splitserve.batch.sender import Sender
from splitserve.client.connection import Connection, printable
from splitserve.client.open_files import allow_connections

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_ERRORS_SHOWN = 5


class Target(NamedTuple):
    model: str
    """The hub id or folder. Results of another model are not resumed from."""
    concurrency: int
    server: AbstractContextManager[Connection]
    """Entered only if something is left to send."""


def run_batch(options: BatchOptions, target: Target) -> int:
    """Return how many lines failed. A signal raises `SystemExit`, with 128 plus its number."""
    source, sink = options.input_file, options.output_file
    if os.path.exists(source) and os.path.exists(sink) and os.path.samefile(source, sink):
        raise SetupError(f"{sink} is the input. Name another file with -o.")
    try:
        with _exit_on_signals(), contextlib.closing(Ledger()) as ledger:
            ledger.add(read_entries(source))
            if not ledger.total:
                raise SetupError(f"{source} holds no request.")
            with contextlib.closing(OutputFile(sink, ledger, target.model)) as output:
                return _Run(options, ledger, output).complete(target)
    except sqlite3.OperationalError as error:
        raise SetupError(
            f"Cannot keep a copy of {source} in the temporary folder, $TMPDIR: {error}."
        ) from None


class _Run:
    def __init__(self, options: BatchOptions, ledger: Ledger, output: OutputFile) -> None:
        self._options, self._ledger, self._output = options, ledger, output
        self._errors_shown = 0
        if options.overwrite:
            output.clear()
        output.resume(keep_failed=not options.retry_failed)
        self._done, self._failed = ledger.counts()

    def complete(self, target: Target) -> int:
        total, path = self._ledger.total, self._options.output_file
        if self._done:
            _say(f"Resuming: {self._done:,} of {total:,} lines have a result in {path}.")
        try:
            sending = any(self._ledger.unanswered(faulty=False))
            concurrency = min(self._options.max_concurrency or target.concurrency, total - self._done)
            allow_connections(concurrency)  # before the server starts, which inherits the limit
            with target.server if sending else contextlib.nullcontext() as connection:
                # Only now, or a mistyped --model would leave lines that bar the mended command.
                for key, entry in self._ledger.unanswered(faulty=True):
                    self._write(key, entry, Outcome(None, entry.fault))
                if connection is not None:
                    self._send(connection, concurrency)
            self._output.finish()
        except (SystemExit, SetupError):
            if self._done:
                _say(f"Stopped with {self._done:,} of {total:,} results in {path}. {self._how_to_resume()}")
            raise
        _say(f"{total - self._failed:,} succeeded and {self._failed:,} failed. The results are in {path}.")
        return self._failed

    def _how_to_resume(self) -> str:
        return (
            f"Run the command again{', without --overwrite,' if self._options.overwrite else ''} to resume."
        )

    def _send(self, connection: Connection, concurrency: int) -> None:
        options, total = self._options, self._ledger.total

        def deliver(key: str, entry: Entry, outcome: Outcome) -> None:
            self._write(key, entry, outcome)
            if self._failed:
                bar.set_postfix(failed=self._failed, refresh=False)
            bar.update()

        with tqdm(
            total=total,
            initial=self._done,
            unit="req",
            disable=options.disable_tqdm,
            mininterval=0.5 if sys.stderr.isatty() else 10,
            smoothing=0,  # results come in waves, so the mean rate predicts best
        ) as bar:
            sender = Sender(connection, options.server_timeout)
            _until_signal(sender.send_all(self._ledger.unanswered(faulty=False), concurrency, deliver))

    def _write(self, key: str, entry: Entry, outcome: Outcome) -> None:
        self._output.write(key, entry, outcome)
        self._done += 1
        if outcome.fault:
            self._failed += 1
            if self._errors_shown < _ERRORS_SHOWN:
                self._errors_shown += 1
                _say(f"Line {entry.line}: {outcome.fault.message:.300}")


def _say(text: str) -> None:
    tqdm.write(printable(text), sys.stderr)


@contextlib.contextmanager
def _exit_on_signals() -> Iterator[None]:
    def unwind(number: int, _: object) -> None:
        raise SystemExit(128 + number)

    before = [signal.signal(number, unwind) for number in _SIGNALS]
    try:
        yield
    finally:
        for number, handler in zip(_SIGNALS, before, strict=True):
            signal.signal(number, handler)


def _until_signal(work: Coroutine[Any, Any, None]) -> None:
    """An exception from a signal handler would cut a task at any point, so here a signal cancels."""
    caught: list[int] = []

    async def main() -> None:
        task = asyncio.create_task(work)

        def cancel(number: int) -> None:
            caught.append(number)
            task.cancel()

        for number in _SIGNALS:
            asyncio.get_running_loop().add_signal_handler(number, cancel, number)
        with contextlib.suppress(asyncio.CancelledError):
            await task

    with _exit_on_signals():  # puts back the handlers that the loop replaces
        uvloop.run(main())
    if caught:
        raise SystemExit(128 + caught[0])
