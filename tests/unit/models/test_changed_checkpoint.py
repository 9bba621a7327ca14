import shutil

import pytest

from splitserve.engine.loader import load_runner
from splitserve.errors import SetupError
from splitserve.models.checkpoint.checkpoint import Checkpoint
from splitserve.options import EngineOptions
from support.engine.tiny_models import write_tiny_llama


def test_weights_that_are_replaced_during_packing_are_not_cached(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    model, other = write_tiny_llama(tmp_path / "a"), write_tiny_llama(tmp_path / "b", seed=1)
    options = EngineOptions(model=str(model), threads=1, device="cpu")

    def replace_the_weights(line):
        if line.startswith("Packing"):
            shutil.copy(other / "model.safetensors", model)

    with pytest.raises(SetupError, match="changed while they were read"):
        load_runner(Checkpoint.open(options), options, replace_the_weights)
    assert not any(path.stat().st_size for path in (tmp_path / "cache/splitserve/weights").iterdir())
