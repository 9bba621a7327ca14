"""Opening a checkpoint's folder, as it is or after an edit."""

import json

import pytest

from splitserve.errors import SetupError
from splitserve.models.checkpoint.checkpoint import Checkpoint
from splitserve.options import EngineOptions


def open_folder(folder, weights=True, **options):
    return Checkpoint.open(EngineOptions(model=str(folder), device="cpu", **options), weights=weights)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def refusal(folder, **options):
    with pytest.raises(SetupError) as caught:
        open_folder(folder, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)
