"""The key that a user's processes share when they are given none. It keeps a host's other users out."""

import contextlib
import os
import secrets
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

from splitserve.errors import SetupError

_KEY_BYTES = 32
_OR_GIVE_ONE = "or give a key with --cluster-key-file"


def user_key() -> bytes:
    return _read(user_key_file())


def user_key_file() -> Path:
    """It is made on first use."""
    reasons = []
    for folder in _folders():
        path = folder / f"splitserve-{os.geteuid()}.key"
        try:
            if not os.path.lexists(path):
                _make(path)
            return path
        except OSError as error:
            reasons.append(f"{folder}: {error.strerror}")
    raise SetupError(
        f"Cannot make this user's cluster key ({'; '.join(reasons) or 'no folder can be written'}). "
        f"Set $XDG_STATE_HOME to a folder that can be written, {_OR_GIVE_ONE}."
    )


def _folders() -> Iterator[Path]:
    """The second is for a user whose home is missing or read-only."""
    state = Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"))
    if state.is_absolute():
        yield state / "splitserve"
    with contextlib.suppress(FileNotFoundError):
        yield Path(tempfile.gettempdir())


def _make(path: Path) -> None:
    """The file appears whole and private. Of processes that make one at once, the first wins."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
        print(secrets.token_hex(_KEY_BYTES), file=draft, flush=True)
        os.fsync(draft.fileno())
        with contextlib.suppress(FileExistsError):
            os.link(draft.name, path)


def _read(path: Path) -> bytes:
    """Another user may have put a link or a pipe there, so neither is followed or waited for."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        with open(descriptor, "rb") as file:
            status = os.fstat(descriptor)
            if status.st_uid != os.geteuid() or not stat.S_ISREG(status.st_mode):
                raise _unusable(path, "it is not a file of this user's")
            if status.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
                raise _unusable(path, f"its mode, {stat.S_IMODE(status.st_mode):o}, lets other users in")
            key = file.read(4 * _KEY_BYTES).strip()
    except OSError as error:
        raise _unusable(path, "it is a link" if path.is_symlink() else str(error.strerror)) from error
    if len(key) < _KEY_BYTES:
        raise _unusable(path, "it is cut short")
    return key


def _unusable(path: Path, reason: str) -> SetupError:
    return SetupError(
        f"Cannot use the cluster key {path}: {reason}. Delete it to have another made, {_OR_GIVE_ONE}."
    )
