import json

import pytest

from splitserve.api.openai_responses.routes import create_response
from support.api import chat_formats
from support.api.turns import turn_for

TURNS = "{% for m in messages %}({{ m.role }}){{ m.content }}{% endfor %}"
NO_SYSTEM = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}"


@pytest.mark.parametrize(
    ("template", "system", "verbosity", "expected"),
    [
        (TURNS, None, "medium", "(user)Hi"),
        (TURNS, None, "low", "(system)Keep your answers short.(user)Hi"),
        (TURNS, "Code.", "high", "(system)Code.\n\nGive full and detailed answers.(user)Hi"),
        (NO_SYSTEM + TURNS, None, "low", "(user)Keep your answers short.\n\nHi"),
        ("{{ verbosity }}" + TURNS, None, "low", "low(user)Hi"),
        ("{{ verbosity }}" + TURNS, None, "medium", "(user)Hi"),
    ],
)
def test_chat_and_responses_tell_the_model_alike(marked_folder, template, system, verbosity, expected):
    model = chat_formats.load(marked_folder(), template)
    messages = [{"role": "system", "content": system}] * bool(system) + [{"role": "user", "content": "Hi"}]
    body = json.dumps({"input": messages, "text": {"verbosity": verbosity}}).encode()
    chat = turn_for(model, messages=messages, verbosity=verbosity).request
    for request in (chat, *create_response(body, model, 1000).requests):
        assert b"".join(map(model.tokenizer.piece, request.prompt)).decode() == expected
