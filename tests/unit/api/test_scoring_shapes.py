"""`echo`, prompt log-probabilities, lists of prompts and `n`, as they look on the wire."""

import json

import pytest

from splitserve.client.sse import json_events
from splitserve.coordinator.errors import OverloadedError
from splitserve.core.sequence import Token
from support.api.scripted_coordinator import Gate

EOS = 2


def complete(api, stream=False, **fields):
    """The choices as plain dicts. Those of a stream are joined."""
    status, body = api.raw("POST", "/v1/completions", fields | {"stream": stream})
    assert status == 200, body
    if not stream:
        return json.loads(body)["choices"]
    choices = {}
    for event in json_events(body):
        for part in event["choices"]:
            whole = choices.setdefault(part["index"], part)
            if whole is not part:
                whole["text"] += part["text"]
                whole["finish_reason"] = part["finish_reason"]
                for name, values in (part["logprobs"] or {}).items():
                    whole["logprobs"][name] += values
    return [choices[index] for index in range(len(choices))]


def test_scoring_shape(api, stream):
    prompts = [api.ids("One two three"), api.ids("Four")]
    api.coordinator.play(Token(EOS, -0.25, ((EOS, -0.25),)))
    long, short = complete(api, stream, prompt=prompts, echo=True, logprobs=1, max_tokens=1)
    assert (long["text"], short["text"], long["finish_reason"]) == ("One two three", "Four", "stop")
    best = api.model.tokenizer.label(7)
    assert long["logprobs"] == {
        "tokens": ["One", " two", " three", "<|im_end|>"],
        "token_logprobs": [None, -1, -2, -0.25],
        "top_logprobs": [None, {best: -0.5, " two": -1}, {best: -0.5, " three": -2}, {"<|im_end|>": -0.25}],
        "text_offset": [0, 3, 7, 13],
    }
    assert short["logprobs"]["token_logprobs"] == [None, -0.25]


def test_scoring_alone_generates_nothing(api, stream):
    (choice,) = complete(api, stream, prompt="One two", echo=True, logprobs=0, max_tokens=0)
    assert (choice["text"], choice["finish_reason"]) == ("One two", "length")
    assert choice["logprobs"]["top_logprobs"] == [None, {" two": -1}]
    assert not api.coordinator.generations
    assert api.create("completions", echo=True, max_tokens=0).usage.completion_tokens == 0


def test_the_best_token_is_not_overwritten_by_one_that_prints_alike(api):
    first, second = api.byte_ids("雨")[:2]
    api.coordinator.play(Token(second, -3.0, ((first, -1.0),)))
    (choice,) = complete(api, prompt="Hi", logprobs=1, max_tokens=1)
    assert choice["logprobs"]["top_logprobs"] == [{"\ufffd": -1.0}]
    (choice,) = complete(api, prompt="Hi", logprobs=1, max_tokens=1, return_tokens_as_token_ids=True)
    assert choice["logprobs"]["top_logprobs"] == [{f"token_id:{first}": -1.0, f"token_id:{second}": -3.0}]


def test_echo_gives_the_text_as_it_was_sent(serve, load_sentencepiece, stream):
    api = serve(load_sentencepiece())
    api.coordinator.play(Token(api.ids("Hi")[0], -1.0))
    (choice,) = complete(api, stream, prompt="Hi!", echo=True, logprobs=0, max_tokens=1)
    assert choice["text"] == "Hi! Hi"
    assert choice["logprobs"]["tokens"] == ["<s>", " Hi", "!", " Hi"]
    assert choice["logprobs"]["text_offset"] == [0, 0, 2, 3]


def test_prompt_logprobs_have_vllms_form(api, route):
    api.coordinator.play(EOS)
    reply = api.create(route, prompt="One two", prompt_logprobs=1)
    listed = reply.prompt_logprobs if route == "chat" else reply.choices[0].prompt_logprobs
    prompt, label = api.coordinator.last.prompt, api.model.tokenizer.label
    assert (len(listed), listed[0]) == (len(prompt), None)
    assert listed[1] == {
        str(prompt[1]): {"logprob": -1, "rank": None, "decoded_token": label(prompt[1])},
        "7": {"logprob": -0.5, "rank": 1, "decoded_token": label(7)},
    }


def test_choices_are_numbered_across_prompts(api, stream):
    api.coordinator.play(*api.ids(" x y z"), EOS)
    choices = complete(api, stream, prompt=["a", "b"], n=2, echo=True)
    assert [choice["text"] for choice in choices] == ["a x y z"] * 2 + ["b x y z"] * 2


def test_a_chat_streams_each_choice_with_its_role(api):
    api.coordinator.play(*api.ids("x y z"), EOS)
    with api.client.chat.completions.stream(
        model="m", messages=[{"role": "user", "content": "Hi"}], n=3
    ) as s:
        reply = s.get_final_completion()
    assert [(c.message.role, c.message.content) for c in reply.choices] == [("assistant", "x y z")] * 3


def test_one_failed_choice_fails_the_request_and_stops_the_others(api):
    class EachInTurn:
        scripts = iter([(100, Gate()), (100, OverloadedError("lost"))])

        def __iter__(self):
            return iter(next(self.scripts))

    api.coordinator.script = EachInTurn()
    assert api.refusal("completions", 429, n=2)["message"] == "lost"


def test_a_list_is_admitted_whole_or_not_at_all(api, stream, monkeypatch):
    submit = api.rpc.submit

    async def only_once(request):
        generations = await submit(request)
        api.coordinator.refusal = OverloadedError("full")
        return generations

    monkeypatch.setattr(api.rpc, "submit", only_once)
    assert api.raw("POST", "/v1/completions", {"prompt": ["a", "b"], "stream": stream})[0] == 429


@pytest.mark.parametrize("keep", [3, -1])
def test_truncation_keeps_the_end(api, route, keep):
    text = " ".join(map(str, range(20_000)))
    api.coordinator.play(EOS)
    api.create(route, prompt=text, messages=[{"role": "user", "content": text}], truncate_prompt_tokens=keep)
    whole = api.ids(text + ("<|im_end|>\n<|im_start|>assistant\n" if route == "chat" else ""))
    assert api.coordinator.last.prompt == whole[-3 if keep == 3 else -255 :]


@pytest.mark.parametrize(
    ("param", "fields"),
    [
        ("n", {"n": 0}),
        ("n", {"n": 129}),
        ("prompt", {"prompt": ["a"] * 17, "n": 128}),
        ("prompt", {"prompt": ["a", ""]}),
        ("prompt", {"prompt": ["a", 5]}),
        ("prompt", {"prompt": [[5] * 200] * 1500, "echo": True, "logprobs": 20}),
        ("prompt_logprobs", {"prompt_logprobs": 21}),
        ("logprobs", {"echo": True, "logprobs": 21}),
        ("cache_salt", {"cache_salt": ""}),
        ("truncate_prompt_tokens", {"truncate_prompt_tokens": 0}),
    ],
    ids=lambda value: str(value)[:30],
)
def test_limits(api, param, fields):
    status, body = api.raw("POST", "/v1/completions", {"prompt": "Hi"} | fields)
    assert (status, json.loads(body)["error"]["param"]) == (400, param)
    assert not api.coordinator.generations


def test_a_streamed_chat_repeats_its_prompts_scores_only_within_the_limit(api):
    api.coordinator.max_model_len = 4096
    fields = {"messages": [{"role": "user", "content": " word" * 2000}], "n": 128, "prompt_logprobs": 20}
    assert api.refusal("chat", stream=True, **fields)["param"] == "prompt_logprobs"
    assert not api.coordinator.generations
    assert len(api.create("chat", max_tokens=1, **fields).prompt_logprobs) > 2000
