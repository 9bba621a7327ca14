from types import SimpleNamespace

import pytest
import torch

from splitserve.engine.sizing import calibration
from splitserve.models.checkpoint.checkpoint import Checkpoint
from splitserve.options import EngineOptions


def test_attention_that_seemed_free_is_priced_by_its_arithmetic(tiny_model, monkeypatch):
    clock = SimpleNamespace(now=0.0)

    def run(chunks):
        clock.now += 0.001 * sum(stop - start for _, start, stop in chunks)

    monkeypatch.setattr(calibration, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    kv_shape = SimpleNamespace(block_bytes=lambda: 1)
    runner = SimpleNamespace(run=run, device=torch.device("cpu"), kv_shape=kv_shape, weight_bytes=1)
    options = EngineOptions(model=tiny_model)
    cost = calibration.calibrate(runner, Checkpoint.open(options).config, options, 1024)
    assert cost.pair_s / cost.token_s == pytest.approx(256 / 102_720)
