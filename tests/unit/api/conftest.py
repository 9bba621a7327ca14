import contextlib
import functools
import json

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from support.api import chat_formats
from support.api.scripted_api import Api
from support.api.scripted_coordinator import WAIT_S, default_model, load_served_model
from support.api.thinking_turns import TEMPLATE

SENTENCEPIECE_WORDS = ["▁", "H", "i", "▁H", "▁Hi", "!"]
SENTENCEPIECE_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


@pytest.fixture(scope="session")
def smollm():
    return default_model()


@pytest.fixture(scope="session")
def smollm_api(smollm):
    with Api(smollm) as api:
        yield api


@pytest.fixture
def api(smollm_api):
    """SmolLM2's tokenizer. No test may leave a generation open."""
    smollm_api.coordinator.reset()
    yield smollm_api
    assert all(generation.closed.wait(WAIT_S) for generation in smollm_api.coordinator.generations)


@pytest.fixture(scope="session")
def thinking_api():
    with Api(load_served_model(chat_template=TEMPLATE)) as api:
        yield api


@pytest.fixture
def serve():
    """Starts a server of the test's own."""
    with contextlib.ExitStack() as stack:
        yield lambda model: stack.enter_context(Api(model))


@pytest.fixture
def sentencepiece_folder(tmp_path):
    """A tokenizer like Llama 2's: it marks spaces, falls back to bytes, and adds BOS like its template."""
    specials = ["<unk>", "<s>", "</s>"]
    symbols = [*specials, *(f"<0x{byte:02X}>" for byte in range(256)), *SENTENCEPIECE_WORDS]
    vocabulary = {symbol: index for index, symbol in enumerate(symbols)}
    merges = [("▁", "H"), ("▁H", "i")]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.add_special_tokens(specials)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    settings = {
        "tokenizer_class": "LlamaTokenizer",
        "unk_token": "<unk>",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "add_bos_token": True,
        "chat_template": SENTENCEPIECE_TEMPLATE,
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"}))
    return tmp_path


@pytest.fixture
def load_sentencepiece(sentencepiece_folder):
    """Its head, of 300, is wider than its tokenizer."""
    return functools.partial(chat_formats.load, sentencepiece_folder)


@pytest.fixture(scope="session")
def marked_folder(tmp_path_factory):
    """Takes a kind of marker, and gives the folder of a tokenizer that has that kind."""

    @functools.cache
    def folder(marker_kind="special"):
        path = tmp_path_factory.mktemp(marker_kind)
        chat_formats.save_tokenizer(path, marker_kind)
        return path

    return folder


@pytest.fixture(scope="session")
def tool_model(marked_folder):
    """Takes one of `chat_formats.FORMATS`, and gives a model that can think and call tools in it."""

    @functools.cache
    def load(format_name, marker_kind="special", **settings):
        return chat_formats.load(marked_folder(marker_kind), chat_formats.template(format_name), **settings)

    return load


@pytest.fixture(params=["chat", "completions"])
def route(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def stream(request):
    return request.param
