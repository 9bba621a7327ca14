import pytest

from splitserve.kernels.disk_cache import cached


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_a_result_is_made_once_for_each_key(folder):
    assert cached("kind", "a", lambda: b"first") == b"first"
    assert cached("kind", "a", lambda: b"second") == b"first"
    assert cached("kind", "b", lambda: b"third") == b"third"


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:-1] + b"?"])
def test_a_damaged_entry_is_rebuilt(folder, damage):
    cached("kind", "a", lambda: b"first")
    [entry] = (folder / "splitserve" / "kind").iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cached("kind", "a", lambda: b"second") == b"second"
    assert cached("kind", "a", lambda: b"third") == b"second"


def test_a_cache_that_cannot_be_written_only_costs_time(folder):
    folder.write_text("a file where the folder should be")
    assert cached("kind", "a", lambda: b"first") == b"first"
    assert cached("kind", "a", lambda: b"second") == b"second"
