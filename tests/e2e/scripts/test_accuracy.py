"""Real weights. The first run downloads them."""

import pytest

from scripts import check_accuracy
from splitserve.options import DEFAULT_MODEL


def test_a_short_and_a_long_prompt_match_transformers():
    assert check_accuracy.main(["--prompts", "2", "--tokens", "8"]) == 0


def test_gpt2_matches_transformers():
    arguments = "--model openai-community/gpt2 --prompts 2 --tokens 4 --longest 40 --exact-only"
    assert check_accuracy.main(arguments.split()) == 0


@pytest.mark.gpu  # the interpreter takes a minute over a real model
@pytest.mark.parametrize("model", [DEFAULT_MODEL, "openai-community/gpt2"])
def test_the_triton_kernels_match_transformers(model):
    assert (
        check_accuracy.main(["--model", model, "--kernels", "triton", "--prompts", "2", "--tokens", "8"]) == 0
    )
