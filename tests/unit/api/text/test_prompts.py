"""What a request's prompt becomes."""

import json
import subprocess
import sys

import pytest
from transformers import AutoTokenizer

from splitserve.errors import SetupError
from splitserve.models.checkpoint.checkpoint import Checkpoint
from splitserve.options import EngineOptions

BOS, EOS = 1, 2
HISTORY = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hi  12 Grüße 🦔\n\n1. list"},
    {"role": "assistant", "content": "Hi!"},
    {"role": "user", "content": " and?"},
]


def sent(api, route="chat", **fields):
    api.create(route, max_tokens=1, **fields)
    return api.coordinator.last.prompt


def sent_text(api, **fields):
    return b"".join(map(api.model.tokenizer.piece, sent(api, **fields))).decode()


def chat_ids(folder, messages, **settings):
    return AutoTokenizer.from_pretrained(folder).apply_chat_template(messages, **settings)["input_ids"]


def test_chat_ids_equal_those_of_transformers(api):
    folder = Checkpoint.open(EngineOptions()).tokenizer_folder
    assert sent(api, messages=HISTORY) == chat_ids(folder, HISTORY, add_generation_prompt=True)
    assert sent(api, messages=HISTORY, add_generation_prompt=False) == chat_ids(folder, HISTORY)
    unfinished = {"messages": HISTORY[:3], "continue_final_message": True}
    assert sent(api, **unfinished) == chat_ids(folder, **unfinished)


def test_there_is_one_bos_token(serve, load_sentencepiece, sentencepiece_folder):
    api = serve(load_sentencepiece())
    ids = sent(api, messages=HISTORY)
    assert ids == chat_ids(sentencepiece_folder, HISTORY, add_generation_prompt=True)
    assert (ids[0], ids.count(BOS)) == (BOS, 1)
    assert sent(api, "completions", prompt="Hi") == [BOS, *api.ids("Hi")]
    assert sent(api, "completions", prompt="Hi", add_special_tokens=False) == api.ids("Hi")
    assert sent(api, "completions", prompt=[7, 8]) == [7, 8]
    assert api.refusal("completions", prompt="")["param"] == "prompt"


def test_a_prompt_may_be_wrapped_in_a_list(api):
    assert sent(api, "completions", prompt=["123"]) == api.ids("123")
    assert sent(api, "completions", prompt=[[0, 9]]) == [0, 9]


@pytest.mark.parametrize("role", ["system", "developer", "user", "assistant", "tool"])
def test_text_parts_are_joined(api, role):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    joined = sent(api, messages=[{"role": role, "content": "one\ntwo"}])
    assert sent(api, messages=[{"role": role, "content": parts}]) == joined


def test_an_image_is_refused(api):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    assert "image_url" in api.refusal("chat", messages=[{"role": "user", "content": [image]}])["message"]


def test_the_sdks_own_reply_can_join_the_history(api):
    api.coordinator.play(api.ids("Yes"), EOS)
    reply = api.create("chat").choices[0].message
    question = {"role": "user", "content": "Hi"}
    plain = sent(api, messages=[question, {"role": "assistant", "content": "Yes"}, question])
    for message in (reply, reply.model_dump()):
        api.client.chat.completions.create(model="m", messages=[question, message, question])
        assert api.coordinator.last.prompt == plain
    assert "None" not in sent_text(api, messages=[question, {"role": "assistant", "content": None}, question])


def test_developer_is_system_unless_the_template_knows_it(api, serve, load_sentencepiece):
    developer = [{"role": "developer", "content": "Be brief."}]
    assert sent(api, messages=developer) == sent(api, messages=HISTORY[:1])
    knowing = "{% for m in messages %}{{ 'Hi' if m.role == 'developer' else '!' }}{% endfor %}"
    assert sent_text(serve(load_sentencepiece(chat_template=knowing)), messages=developer) == " Hi"


def test_a_template_from_a_file_gets_its_variables(serve, load_sentencepiece, tmp_path):
    path = tmp_path / "mine.jinja"
    path.write_text("{{ messages[0].content }}{{ mark }}", encoding="utf-8-sig")
    api = serve(load_sentencepiece(chat_template=str(path)))
    assert sent_text(api, chat_template_kwargs={"mark": "!"}) == " Hi!"
    for name in ("chat_template", "tokenize", "messages"):
        assert api.refusal("chat", chat_template_kwargs={name: "x"})["param"] == "chat_template_kwargs"


def test_a_templates_own_refusal_is_a_400(serve, load_sentencepiece):
    api = serve(load_sentencepiece(chat_template="{{ raise_exception('Roles must alternate') }}"))
    assert "Roles must alternate" in api.refusal("chat")["message"]


def test_a_model_with_no_template_still_completes(serve, load_sentencepiece, sentencepiece_folder):
    path = sentencepiece_folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"chat_template": None}))
    api = serve(load_sentencepiece())
    assert "--chat-template" in api.refusal("chat")["message"]
    assert api.answer("completions", False).completion_tokens == 16


@pytest.mark.parametrize(
    ("files", "settings", "message"),
    [
        ({}, {"chat_template": "{% for %}"}, "not valid Jinja"),
        ({}, {"chat_template": "missing.jinja"}, "missing.jinja"),
        ({}, {"generation_config": "nonsense"}, "--generation-config"),
        ({"generation_config.json": "{"}, {}, "generation_config.json"),
        ({"generation_config.json": '{"top_p": 7}'}, {}, "top_p"),
        ({"tokenizer.json": "{}"}, {}, "Cannot load the tokenizer"),
        ({"tokenizer.json": None}, {}, "--tokenizer"),
    ],
)
def test_bad_set_ups_get_one_message(load_sentencepiece, sentencepiece_folder, files, settings, message):
    for name, text in files.items():
        if text is None:
            (sentencepiece_folder / name).unlink()
        else:
            (sentencepiece_folder / name).write_text(text)
    with pytest.raises(SetupError, match=message):
        load_sentencepiece(**settings)


def test_code_in_a_checkpoint_never_runs_and_torch_is_not_loaded(sentencepiece_folder):
    (sentencepiece_folder / "custom.py").write_text("raise SystemExit('the checkpoint ran code')")
    path = sentencepiece_folder / "tokenizer_config.json"
    custom = {"tokenizer_class": "CustomTokenizer", "auto_map": {"AutoTokenizer": [None, "custom.Custom"]}}
    path.write_text(json.dumps(json.loads(path.read_text()) | custom))
    program = (
        "import sys, pathlib, splitserve.api.server\n"
        "from splitserve.text.served_model import ServedModel\n"
        "folder = pathlib.Path(sys.argv[1])\n"
        "ServedModel.load(name='m', root='m', folder=folder, tokenizer_folder=folder, vocab_size=300)\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program, sentencepiece_folder], check=True)
