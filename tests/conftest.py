import pytest

from splitserve import LLM
from tests.support.tiny_models import TOKENIZER_SIZE, write_tiny_llama


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A tiny random model whose head is wider than its tokenizer."""
    return str(write_tiny_llama(tmp_path_factory.mktemp("tiny"), vocab_size=TOKENIZER_SIZE + 13))


@pytest.fixture(scope="session")
def alone(tiny_model):
    """The oracle: one request at a time on one mixed engine, with no cache."""
    with LLM(tiny_model, threads=1, enable_prefix_caching=False, num_gpu_blocks_override=64) as llm:
        yield llm
