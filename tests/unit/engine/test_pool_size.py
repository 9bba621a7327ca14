import pytest

from splitserve.engine.sizing.pool_size import host_budget, size_pool
from splitserve.errors import SetupError
from splitserve.options import EngineOptions


@pytest.fixture(autouse=True)
def _a_thousand_bytes_free(monkeypatch):
    monkeypatch.setattr("splitserve.engine.sizing.pool_size.available_bytes", lambda: 1000)


def test_the_default_pool_is_a_share_of_what_the_weights_leave():
    assert size_pool(EngineOptions(), 4096, 10, host_budget(600, 2)) == (6, 96)


def test_a_pool_that_would_push_out_the_weights_is_refused():
    with pytest.raises(SetupError, match="Too little memory"):
        size_pool(EngineOptions(kv_cache_memory_bytes=500), 4096, 10, host_budget(600, 1))
