"""The habits and failures of servers other than ours."""

import asyncio
import json

import pytest

from splitserve import SetupError, bench
from splitserve.benchmark.client import Client
from splitserve.benchmark.options import BenchOptions
from splitserve.benchmark.records import Reply, Request
from splitserve.benchmark.stream import StreamReader
from splitserve.options import DEFAULT_MODEL

DONE = b"data: [DONE]\n\n"
THREE = Request([5, 6], 2, 3)


def text(piece, finish=None):
    return {"choices": [{"text": piece, "finish_reason": finish}]}


def delta(finish=None, **fields):
    return {"choices": [{"delta": fields, "finish_reason": finish}]}


def usage(tokens):
    return {"choices": [], "usage": {"prompt_tokens": 2, "completion_tokens": tokens}}


WHOLE = [text("a"), text("b"), text("c", "length"), usage(3), DONE]


def load(server, requests=(THREE,), max_concurrency=None, **options):
    async def run():
        async with Client(BenchOptions(base_url=server.url, model="m", **options)) as client:
            return await client.send_all(requests, max_concurrency)

    return asyncio.run(run())


@pytest.mark.parametrize(
    ("events", "arrivals"),
    [
        (
            [delta(role="assistant", content=""), *[delta(content="a")] * 3, delta("length"), usage(3)],
            [1, 2, 3],
        ),
        (
            [
                delta(role="assistant", content=""),
                delta(content="ab"),
                delta("length", content="c"),
                usage(3),
            ],
            [1, 2],
        ),
        ([delta(reasoning_content="a"), delta(content="b"), delta("length", content="c")], [0, 1, 2]),
        ([text(""), text("é"), text("", "length"), usage(3)], [0, 1, 2]),
        (
            [text(""), text("a"), text("b"), text("c"), text("", "length") | {"usage": usage(3)["usage"]}],
            [1, 2, 3],
        ),
        ([text("abc"), text("", "length"), usage(3)], [0]),
    ],
    ids=["role first", "bundled", "reasoning, no usage", "tokens without text", "padding", "one piece"],
)
def test_which_chunks_are_tokens(events, arrivals):
    reader, reply = StreamReader(), Reply(0.0)
    for now, event in enumerate(events):
        for byte in f": ping\r\ndata:{json.dumps(event, ensure_ascii=False)}\r\n\r\n".encode():
            reader.feed(bytes([byte]), now)
    reader.finish(reply, THREE, may_stop=False)
    assert (reply.failure, reply.output_tokens, reply.arrivals) == (None, 3, arrivals)


async def hang_up(request):
    request.transport.close()


@pytest.mark.parametrize(
    ("steps", "reason"),
    [
        ([text("a")] * 3, "cut off"),
        ([text("a"), hang_up], "cut off"),
        ([text("a", "stop"), usage(1), DONE], "short reply"),
        ([text("a"), text("b"), text("", "length"), DONE], "short reply"),
        ([usage(3), DONE], "short reply"),
        ([*WHOLE[:3], {"error": {"message": "boom"}}, DONE], "error event"),
        ([text("a"), text("b"), text("c", "abort"), usage(3), DONE], "error event"),
        ([b"data: {oops\n\n", *WHOLE], "bad event"),
        ([[1], *WHOLE], "bad event"),
    ],
)
def test_a_broken_reply_fails_with_its_reason(other, steps, reason):
    other.steps = steps
    assert load(other)[0].failure.reason == reason


def test_a_silent_server_times_out(other):
    other.steps = [lambda _: asyncio.Event().wait()]
    assert load(other, request_timeout_sec=0.05)[0].failure.reason == "timeout"


def test_an_answer_that_is_not_a_stream_fails(other):
    other.refusal = 200, text("abc", "length")
    assert load(other)[0].failure.reason == "not streamed"


def test_a_reply_may_stop_early_if_its_end_is_not_ignored(other):
    other.steps = [text("a", "stop"), usage(1), DONE]
    assert load(other, ignore_eos=False)[0].failure is None
    assert "ignore_eos" not in other.bodies[0]


def test_a_key_is_sent_and_never_quoted(other, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-made-up")
    other.refusal = 403, {"error": {"message": "\x1bsk-made-up is wrong"}}
    assert str(load(other, header=["X-Team=a=b"])[0].failure) == "HTTP 403: *** is wrong"
    assert (other.headers[0]["Authorization"], other.headers[0]["X-Team"]) == ("Bearer sk-made-up", "a=b")


def test_arrivals_do_not_wait_for_a_server_that_answers_nothing_until_all_have_come(other):
    everyone = asyncio.Barrier(256)
    other.steps = [lambda _: everyone.wait(), *WHOLE]
    requests = [THREE._replace(arrival=index / 2000) for index in range(256)]
    assert not any(reply.failure for reply in load(other, requests, request_timeout_sec=20))


def test_a_closed_loop_fills_its_slots_and_no_more(other):
    three = asyncio.Barrier(3)
    other.steps = [lambda _: three.wait(), *WHOLE]
    replies = load(other, [THREE] * 9, 3, request_timeout_sec=20)
    assert not any(reply.failure for reply in replies)
    assert max(sum(r.sent <= reply.sent < r.ended for r in replies) for reply in replies) == 3


@pytest.mark.parametrize(
    ("events", "arrivals"),
    [
        ([text("ab"), text("cd"), text("", "length"), usage(8)], [0, 1, 2]),
        ([text("", "stop"), usage(0)], [0]),
    ],
    ids=["stall before the end", "immediate stop"],
)
def test_the_wait_for_an_empty_last_chunk_counts_while_tokens_are_unaccounted_for(events, arrivals):
    reader, reply = StreamReader(), Reply(0.0)
    for now, event in enumerate(events):
        reader.feed(f"data: {json.dumps(event)}\n\n".encode(), now)
    reader.finish(reply, Request([5, 6], 2, 8), may_stop=True)
    assert (reply.failure, reply.arrivals) == (None, arrivals)


def test_a_server_that_listens_before_it_can_serve_is_waited_for(other, monkeypatch):
    other.steps, other.refusal = WHOLE, (503, {"error": {"message": "No node is ready."}})
    small = {"base_url": other.url, "model": DEFAULT_MODEL, "random_input_len": 2, "random_output_len": 3}
    with pytest.raises(SetupError, match=r"still answers HTTP 503: No node"):
        bench(**small, ready_check_timeout_sec=0.001)
    send = Client.send

    async def send_and_finish_loading(client, request):
        reply, other.refusal = await send(client, request), None
        return reply

    monkeypatch.setattr(Client, "send", send_and_finish_loading)
    assert bench(**small, num_prompts=1, ready_check_timeout_sec=60)["completed"] == 1
