"""Every tensor of a checkpoint is used as transformers uses it, or stops the start."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.engine.checkpoints import edit_config, open_folder, refusal
from support.engine.runners import attached, difference, last_logprobs
from support.engine.threaded_ranks import answers_of
from support.engine.tiny_models import write_tiny_model

HEAD = "lm_head.weight"
EMBEDDINGS = {"llama": "model.embed_tokens.weight", "gpt2": "transformer.wte.weight"}


@pytest.fixture(scope="module")
def untied(tmp_path_factory):
    return {name: write_tiny_model(tmp_path_factory.mktemp(name), name) for name in EMBEDDINGS}


@pytest.fixture
def tied(untied, tmp_path):
    """Copies a model that has a head of its own, and says in config.json that it has none."""

    def tied(family, change=None):
        folder = shutil.copytree(untied[family], tmp_path / "tied")
        edit_config(folder, tie_word_embeddings=True)
        if change:
            tensors = load_file(folder / "model.safetensors")
            change(tensors)
            save_file(tensors, folder / "model.safetensors")
        return folder

    return tied


@pytest.mark.parametrize("family", EMBEDDINGS)
@pytest.mark.parametrize("head", ["different", "equal", "equal but for its last weight", "alone"])
def test_a_stored_head_is_used_as_transformers_uses_it(tied, family, head):
    def change(tensors):
        if head == "alone":
            del tensors[EMBEDDINGS[family]]
        elif head != "different":
            tensors[HEAD] = tensors[EMBEDDINGS[family]].clone()
            tensors[HEAD][-1, -1] += head != "equal"

    folder = tied(family, change)
    assert difference(folder, 20, 4, device="cpu") < 2e-4
    assert open_folder(folder).config.tie_word_embeddings == (head in ("equal", "alone"))


@pytest.mark.parametrize(("sizes", "options"), [((2, 2), {}), ((1, 2), {"quantization": "int8"})])
def test_ranks_use_a_stored_head(untied, tied, sizes, options):
    assert answers_of(tied("llama"), *sizes, **options) == answers_of(untied["llama"], *sizes, **options)


def test_ranks_take_the_embedding_from_a_head_that_is_stored_alone(untied, tied, tmp_path):
    usual = tied("llama", lambda tensors: tensors.update({EMBEDDINGS["llama"]: tensors.pop(HEAD)}))
    expected = answers_of(usual.rename(tmp_path / "usual"), 2, 2)
    assert answers_of(tied("llama", lambda tensors: tensors.pop(EMBEDDINGS["llama"])), 2, 2) == expected


def test_a_draft_model_uses_a_stored_head(untied, tied):
    with attached(untied["llama"], speculative_config={"model": str(tied("llama"))}) as (runner, _):
        assert runner.draft.revision["config"] == runner.revision["config"]


def test_weights_that_were_packed_without_the_head_are_not_reused(untied, tied, monkeypatch):
    folder, expected = tied("llama"), last_logprobs(untied["llama"], 9, 2, device="cpu")[1]
    with monkeypatch.context() as ignoring:
        ignoring.setattr("splitserve.models.checkpoint.weight_files._are_equal", lambda *_: True)
        assert not torch.equal(last_logprobs(folder, 9, 2, device="cpu")[1], expected)
    assert torch.equal(last_logprobs(folder, 9, 2, device="cpu")[1], expected)


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("llama", "model.layers.1.self_attn.q_proj.bias"),
        ("llama", "model.layers.0.self_attn.q_norm.weight"),
        ("llama", "model.layers.0.mlp.up_proj.weight_scale"),
        ("llama", "model.layers.0.attn.bias"),
        ("llama", "lm_head.bias"),
        ("gpt2", "wpe.weight"),
        ("gpt2", "h.0.attn.c_attn.bias"),
    ],
)
def test_a_tensor_that_would_be_ignored_is_named(untied, tied, family, name):
    folder = tied(family, lambda tensors: tensors.update({name: torch.ones(64)}))
    assert f"hold {name}, which" in refusal(folder)
    assert f"hold {name}, which" in refusal(folder, pipeline_parallel_size=2, quantization="int8")
    assert f"hold {name}, which" in refusal(untied[family], speculative_config={"model": str(folder)})


def test_layers_beyond_those_of_the_config_are_named(tied):
    edit_config(folder := tied("llama"), num_hidden_layers=1)
    assert "hold model.layers.1.input_layernorm.weight, " in refusal(folder)
    assert "and 6 more" in refusal(folder)


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("llama", "model.layers.0.self_attn.rotary_emb.inv_freq"),
        ("llama", "model.rotary_emb.inv_freq"),
        ("gpt2", "transformer.h.1.attn.bias"),
        ("gpt2", "h.1.attn.masked_bias"),
    ],
)
def test_a_buffer_that_follows_from_the_config_is_passed_over(untied, tied, family, name):
    folder = tied(family, lambda tensors: tensors.update({name: torch.ones(8)}))
    assert open_folder(folder).tensors.keys() == open_folder(untied[family]).tensors.keys()


def test_a_tensor_in_two_shards_is_refused(tied):
    folder = tied("llama")
    (folder / "model.safetensors").rename(folder / "a.safetensors")
    save_file({"model.norm.weight": torch.ones(64)}, folder / "b.safetensors")
    index = {"weight_map": {HEAD: "a.safetensors", "model.norm.weight": "b.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert "model.norm.weight is in both" in refusal(folder)


def test_an_adapter_beside_the_weights_is_refused(tied):
    (folder := tied("llama")).joinpath("adapter_config.json").write_text("{}")
    assert "has an adapter" in refusal(folder)
