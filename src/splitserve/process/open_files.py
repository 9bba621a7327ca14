"""Room for many connections at once."""

import contextlib
import resource

_SPARE_FILES = 256


def allow_connections(count: int) -> None:
    """The usual limit of 1,024 open files would fail requests that the server never saw."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = count + _SPARE_FILES if hard == resource.RLIM_INFINITY else min(count + _SPARE_FILES, hard)
    if 0 <= soft < wanted:
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
