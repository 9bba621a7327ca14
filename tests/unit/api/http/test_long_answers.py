"""Answers too long to be held as objects or written at once."""

import gc
import itertools
import json
import socket
import tracemalloc

import pytest

from splitserve.api.http import json_pieces
from splitserve.api.openai.completions import create_completion
from splitserve.api.pipeline import output_reader, response
from splitserve.api.pipeline.prepared import Usage
from splitserve.client.sse import json_events
from splitserve.core.sequence import Token
from splitserve.text import stop_strings
from splitserve.text.stop_strings import StopMatcher
from splitserve.text.token_log import score_log
from support.api.scripted_coordinator import WAIT_S

RATED = Token(100, -0.5, tuple((200 + rank, -1.0 - rank) for rank in range(20)))
CHAT = "/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True}
COMPLETION = "/v1/completions", {"prompt": [[5, 6, 7, 8], [9, 10]], "echo": True, "logprobs": 2}


def documents(body):
    found = json_events(body) or [json.loads(body)]
    return [{k: v for k, v in each.items() if k not in ("id", "created")} for each in found]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("path", "fields"), [CHAT, COMPLETION], ids=["chat", "completion"])
def test_an_answer_in_small_pieces_is_the_same_answer(api, monkeypatch, path, fields, stream):
    fields = fields | {
        "n": 2,
        "max_tokens": 5,
        "prompt_logprobs": 1,
        "return_token_ids": True,
        "stream": stream,
    }
    api.coordinator.script = itertools.repeat(RATED)
    status, whole = api.raw("POST", path, fields)
    assert status == 200
    monkeypatch.setattr(json_pieces, "_ITEMS_AT_ONCE", 2)
    monkeypatch.setattr(response, "_BLOCK_BYTES", 16)
    status, in_pieces = api.raw("POST", path, fields)
    assert status == 200
    assert sorted(map(json.dumps, documents(in_pieces))) == sorted(map(json.dumps, documents(whole)))


def test_http_1_0_gets_a_length_and_no_chunks(api, monkeypatch):
    monkeypatch.setattr(response, "_BLOCK_BYTES", 16)
    body = b'{"prompt": "Hi", "n": 3}'
    with socket.create_connection(("127.0.0.1", api.port)) as link, link.makefile("rb") as reader:
        link.sendall(b"POST /v1/completions HTTP/1.0\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
        head, _, answer = reader.read().partition(b"\r\n\r\n")
    assert b"content-length: %d\r\n" % len(answer) in head + b"\r\n"
    assert len(json.loads(answer)["choices"]) == 3


def test_a_listing_of_prompt_logprobs_is_never_held_whole(api):
    length = 1500
    body = {"prompt": [5] * length, "prompt_logprobs": 20, "max_tokens": 0}
    reply = create_completion(json.dumps(body).encode(), api.model, 4096).reply
    reply.take_scores(0, itertools.islice(itertools.cycle([RATED]), length - 1))
    sizes = list(map(len, reply.whole([[]], Usage(length, 0, 0))))
    assert max(sizes) < sum(sizes) / 10


def test_kept_tokens_are_packed():
    tracemalloc.start()
    try:
        log = score_log()
        for _ in range(1000):
            log.extend([RATED._replace(top_logprobs=tuple((i + 1000, i / 3) for i in range(20)))])
        gc.collect()  # which empties the free lists
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 1000 * 21 * 20


def test_an_unstreamed_answer_has_a_limit_and_a_stream_has_none(api, monkeypatch):
    monkeypatch.setattr(response, "MAX_HELD", 100)
    api.coordinator.script = itertools.repeat(RATED)
    fields = {"prompt": "Hi", "n": 2, "logprobs": 4, "max_tokens": 11}
    for certain in (True, False):
        status, answer = api.raw("POST", "/v1/completions", fields | {"ignore_eos": certain})
        assert (status, json.loads(answer)["error"]["code"]) == (400, "answer_too_large")
        assert bool(api.coordinator.generations) != certain
        assert all(generation.closed.wait(WAIT_S) for generation in api.coordinator.generations)
    assert api.raw("POST", "/v1/completions", fields | {"max_tokens": 10})[0] == 200
    assert b"error" not in api.raw("POST", "/v1/completions", fields | {"stream": True})[1]


def test_the_text_of_an_unstreamed_answer_counts(api, monkeypatch):
    monkeypatch.setattr(response, "MAX_HELD_BYTES", 2000)
    for token, status in ((100, 200), (46778, 400)):  # which spells 81 bytes
        api.coordinator.script = itertools.repeat(token)
        assert api.raw("POST", "/v1/completions", {"prompt": "Hi", "max_tokens": 50})[0] == status


def test_tokens_that_come_while_prompts_are_admitted_wait_to_be_read(api):
    api.coordinator.play([RATED] * 32)
    fields = {
        "prompt": [[5]] * 16,
        "n": 100,
        "max_tokens": 32,
        "logprobs": 20,
        "stop": api.model.tokenizer.label(100),
    }
    assert api.raw("POST", "/v1/completions", fields)[0] == 200


def test_unread_tokens_are_counted_over_all_choices(api, monkeypatch):
    monkeypatch.setattr(output_reader, "MAX_UNREAD_BYTES", 1000)
    api.coordinator.play([100] * 60)
    fields = {"prompt": "Hi", "n": 2, "max_tokens": 60, "stream": True}
    assert b"fell 1000 bytes of tokens behind" in api.raw("POST", "/v1/completions", fields)[1]
    assert all(generation.closed.wait(WAIT_S) for generation in api.coordinator.generations)


def test_long_stop_strings_cost_a_search_or_two_for_each_character(monkeypatch):
    searches, search = [], stop_strings.bisect_right
    monkeypatch.setattr(stop_strings, "bisect_right", lambda *given: searches.append(1) or search(*given))
    matcher = StopMatcher(tuple("a" * 1021 + f"b{index:02}" for index in range(64)), include_stop=False)
    shown = "".join(matcher.push("a") for _ in range(3000))
    assert len(shown) == 3000 - 1021
    assert len(searches) <= 2 * 3000
