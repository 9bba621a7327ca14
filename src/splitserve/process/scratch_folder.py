"""A private temporary folder that lasts for as long as any process uses it.

Each user holds a shared lock on it. That also keeps systemd-tmpfiles from ageing it out under a server.
"""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

_PREFIX = "splitserve-launch-"


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """It first removes those that SIGKILL has left behind."""
    for earlier in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with hold_folder(earlier):
            pass
    while True:
        folder = Path(tempfile.mkdtemp(prefix=_PREFIX))
        with hold_folder(folder) as kept:
            if kept or folder.exists():  # another launch can take it for one of those before it is locked
                yield folder
                return


@contextlib.contextmanager
def hold_folder(folder: Path) -> Iterator[bool]:
    """Whether this user has that scratch folder here. If so it stays, until its last user leaves."""
    with contextlib.ExitStack() as stack:
        kept = False
        with contextlib.suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            stack.callback(os.close, descriptor)
            if folder.name.startswith(_PREFIX) and os.fstat(descriptor).st_uid == os.geteuid():
                with contextlib.suppress(OSError):  # where nothing can be locked, nothing is removed either
                    fcntl.flock(descriptor, fcntl.LOCK_SH)
                stack.callback(_remove_if_unused, folder, descriptor)
                kept = folder.exists()
        yield kept


def _remove_if_unused(folder: Path, descriptor: int) -> None:
    with contextlib.suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        shutil.rmtree(folder)
