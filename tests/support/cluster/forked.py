"""The real command in a real process, forked from one that has done the imports: it starts in a moment."""

import multiprocessing
import os
import signal
import sys
import tempfile

import psutil

from splitserve.__main__ import main

from ..waiting import eventually
from .processes import START_S, Command

_PRELOADED = [
    "splitserve.node.process",
    "splitserve.launch.coordinator_process",
    "splitserve.launch.api_process",
    __name__,
]


class Forked(Command):
    """`freeze_at` is (class, method, condition): the process sends itself SIGSTOP, once, just before the
    first call whose arguments meet the condition. A test can then kill it at an exact point.
    """

    def __init__(self, *arguments, freeze_at=None):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_PRELOADED)
        self._command = list(map(str, arguments))
        self._log, self._log_start = tempfile.NamedTemporaryFile(), 0  # noqa: SIM115
        given = self._command, self._log.name, freeze_at, dict(os.environ)
        self._child = context.Process(target=_run, args=given, daemon=True)
        self._child.start()
        self.process = psutil.Process(self._child.pid)
        self.process.poll = lambda: self._child.exitcode

    def wait_until_frozen(self):
        eventually(lambda: self.process.status() == psutil.STATUS_STOPPED, START_S)

    def kill(self):
        self._child.kill()
        self._child.join()

    def stop(self):
        self.kill()
        self._child.close()
        print(self.output)  # pytest shows it when a test fails


def forked_node(address, model, role, *flags, freeze_at=None):
    usual = ["--device=cpu", "--threads=1", "--num-gpu-blocks-override=64"]
    return Forked(
        "node", model, f"--role={role}", f"--coordinator={address}", *usual, *flags, freeze_at=freeze_at
    )


def after_ten_tokens(machine, now):
    """A condition for `NodeMachine.plan`."""
    return machine.scheduler.tokens_generated >= 10


def after_a_first_piece(connection, write):
    """A condition for a connection's `write`."""
    return write.start > 0


def _run(arguments, log, freeze_at, environment):
    os.environ.clear()  # the fork server has that of whichever test started it
    os.environ.update(environment)
    with open(log, "a") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    if freeze_at:
        _freeze_before(*freeze_at)
    sys.argv = ["splitserve", *arguments]
    main()


def _freeze_before(owner, name, condition):
    method = getattr(owner, name)

    def freezing(*arguments):
        if condition(*arguments):
            setattr(owner, name, method)
            signal.raise_signal(signal.SIGSTOP)
        return method(*arguments)

    setattr(owner, name, freezing)
