import errno
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from splitserve.kernels.disk_cache import entry_path
from splitserve.kernels.mapped_cache import mapped

LARGE = bytes(range(251)) * 20_000  # more than two huge pages


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "splitserve" / "kind"


def get(key, content, **settings):
    def make(write):
        for start in range(0, len(content), 1_500_000):
            write(content[start : start + 1_500_000])

    return mapped("kind", key, make, **settings).tobytes()


def test_an_entry_is_made_once_for_each_key():
    assert get("a", LARGE) == LARGE
    assert get("a", b"second") == LARGE
    assert get("b", b"third") == b"third"


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-1], lambda data: data[:3_000_000] + b"\xff" + data[3_000_001:]],
)
def test_a_damaged_entry_is_rebuilt(folder, damage):
    get("a", LARGE)
    [entry] = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert get("a", b"second") == b"second"
    assert get("a", b"third") == b"second"


def test_a_second_start_waits_for_the_first_but_not_for_ever():
    writing, may_finish = threading.Event(), threading.Event()

    def slowly(write):
        writing.set()
        may_finish.wait(30)
        write(b"first")

    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(mapped, "kind", "a", slowly)
        assert writing.wait(30)
        second = pool.submit(get, "a", b"second")
        with pytest.raises(TimeoutError):
            get("a", b"third", patience_s=0.1)
        may_finish.set()
        assert first.result() == second.result() == b"first"


def test_a_full_disk_is_reported_and_left_as_it_was(folder, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=len(LARGE))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(OSError, match="full") as raised:
        get("a", LARGE)
    assert raised.value.errno == errno.ENOSPC
    assert list(folder.iterdir()) == []


def test_abandoned_drafts_and_the_entries_used_longest_ago_are_removed(folder):
    for age, key in enumerate("abc"):
        get(key, b"old")
        os.utime(entry_path("kind", key), (age, age))
    entry_path("kind", "d").with_suffix(".part").write_bytes(b"its writer was killed")
    in_use = mapped("kind", "a", lambda write: write(b"new"))
    get("d", b"new", kept_bytes=32 << 20)
    assert set(folder.iterdir()) == {entry_path("kind", key) for key in "acd"}
    get("e", b"new", kept_bytes=0)
    assert list(folder.iterdir()) == [entry_path("kind", "e")]
    assert in_use == b"old"
