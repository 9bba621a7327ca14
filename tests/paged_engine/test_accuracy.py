"""The default model's real weights. The first run downloads them."""

from scripts import check_accuracy


def test_a_short_and_a_long_prompt_match_transformers():
    assert check_accuracy.main(["--prompts", "2", "--tokens", "8"]) == 0
