"""Good checkpoints open; each kind of bad one gets one clear message."""

import hashlib
import os
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from splitserve.models.checkpoint.checkpoint import Checkpoint
from splitserve.models.checkpoint.weight_files import fingerprint
from splitserve.options import EngineOptions
from support.engine.checkpoints import edit_config, open_folder, refusal
from support.engine.tiny_models import TOKENIZER_SIZE, write_tiny_llama


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("original"))


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba", "architectures": ["MambaForCausalLM"]}, "MambaForCausalLM"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "Supported: LlamaForCausalLM"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "RoPE type longrope"),
        ({"rope_scaling": {"type": "linear"}}, "no factor"),
        ({"rope_scaling": "linear"}, "JSON object"),
        ({"partial_rotary_factor": 0.5}, "part of each head"),
        ({"quantization_config": {"bits": 4}}, "quantized"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"hidden_size": None}, "hidden_size"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"num_key_value_heads": 3}, "multiple of"),
        ({"head_dim": 15}, "even"),
        ({"intermediate_size": 100}, "[112, 64], but config.json implies [100, 64]"),
        ({"num_hidden_layers": 3}, "lack model.layers.2"),
        ({"vocab_size": 2**40}, "GiB of memory"),
    ],
)
def test_a_bad_config_is_named(folder, changes, message):
    edit_config(folder, **changes)
    assert message in refusal(folder)


@pytest.mark.parametrize("hidden_size", [64.0, "64"])
def test_the_head_size_follows_from_a_size_however_it_is_spelt(folder, hidden_size):
    edit_config(folder, hidden_size=hidden_size, head_dim=None)
    assert Checkpoint.open(EngineOptions(model=str(folder))).config.head_dim == 16


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
@pytest.mark.parametrize("kept", [None, 0, 0.5, 0.99])
def test_a_missing_or_truncated_file_is_named(folder, name, kept):
    if kept is None:
        (folder / name).unlink()
    else:
        os.truncate(folder / name, int((folder / name).stat().st_size * kept))
    assert name in refusal(folder)


def test_pickled_weights_are_refused_even_when_weights_are_not_wanted(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert "pickled" in refusal(folder, weights=False)


def test_a_missing_shard_is_named(tmp_path):
    shard = sorted(write_tiny_llama(tmp_path, max_shard_size="60KB").glob("*.safetensors"))[1]
    shard.unlink()
    assert shard.name in refusal(tmp_path)


def test_integer_weights_are_refused(folder):
    tensors = load_file(folder / "model.safetensors")
    save_file({name: tensor.to(torch.int8) for name, tensor in tensors.items()}, folder / "model.safetensors")
    assert "type I8" in refusal(folder)


def test_dynamic_rope_is_refused_where_it_would_depend_on_the_length(folder):
    edit_config(folder, rope_scaling={"type": "dynamic", "factor": 2})
    open_folder(folder, max_model_len=1024)
    assert "--max-model-len" in refusal(folder, max_model_len=1025)


def test_a_path_that_is_not_a_folder(folder):
    assert "is a file" in refusal(folder / "config.json")
    assert "neither a folder nor" in refusal(folder / "absent")


def test_old_and_new_spellings_of_rope_agree(folder):
    edit_config(folder, rope_parameters={"rope_type": "linear", "factor": 2, "rope_theta": 500})
    new = open_folder(folder).config
    edit_config(folder, rope_parameters=None, rope_theta=500, rope_scaling={"type": "linear", "factor": 2})
    assert open_folder(folder).config == new
    assert (new.rope.rope_type, new.rope.rope_theta) == ("linear", 500)


def test_the_tokenizer_can_come_from_elsewhere(folder, original):
    (folder / "tokenizer.json").unlink()
    checkpoint = open_folder(folder, tokenizer=str(original))
    assert (checkpoint.tokenizer_folder, checkpoint.tokenizer_size) == (original, TOKENIZER_SIZE)


def test_the_fingerprint_follows_the_content_and_not_the_place(folder, tmp_path):
    weights = folder / "model.safetensors"
    content = weights.read_bytes()
    blob = tmp_path / "blobs" / hashlib.sha256(content).hexdigest()
    blob.parent.mkdir()
    blob.write_bytes(content)
    assert fingerprint([weights]) == fingerprint([blob])
    weights.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    assert fingerprint([weights]) != fingerprint([blob])


def test_offline_the_hub_cache_serves_and_torch_is_not_imported(original, tmp_path):
    repository = tmp_path / "models--someone--tiny"
    snapshot = shutil.copytree(original, repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("a" * 40)
    script = """
import sys
from splitserve.models.checkpoint.checkpoint import Checkpoint, EngineOptions, SetupError
print(Checkpoint.open(EngineOptions(model="someone/tiny")).folder)
print({"torch", "transformers"} & set(sys.modules))
try:
    Checkpoint.open(EngineOptions(model="someone/else"))
except SetupError as error:
    print(error)
"""
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    lines = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).splitlines()
    assert lines[:2] == [str(snapshot), "set()"]
    assert lines[2].startswith("someone/else is not a folder or a cached model")
