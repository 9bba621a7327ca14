"""Tokens become the same text, and stop in the same place, however they arrive."""

import itertools
import json

import pytest

from support.api.scripted_coordinator import WAIT_S, Gate

EOS = 2


def groupings(items):
    for cuts in itertools.product((False, True), repeat=len(items) - 1):
        groups = [[items[0]]]
        for cut, item in zip(cuts, items[1:], strict=True):
            if cut:
                groups.append([])
            groups[-1].append(item)
        yield groups


def test_text_does_not_depend_on_chunking(api, route, stream):
    text = "Grüße 🦔 雨"
    ids = api.byte_ids(text)
    for size in range(1, len(ids) + 1):
        api.coordinator.play(*(ids[i : i + size] for i in range(0, len(ids), size)), EOS)
        assert api.answer(route, stream, max_tokens=99) == (text, "stop", len(ids) + 1)


def test_every_grouping_of_two_long_characters_gives_the_same_chunks(api):
    for groups in groupings(api.byte_ids("🦔雨")):
        api.coordinator.play(*groups, EOS)
        chunks = [api.text_of(chunk) for chunk in api.create("chat", stream=True)]
        assert chunks == ["", "", "", "🦔", "", "", "雨", ""]


def test_real_replacement_characters_do_not_stall_the_stream(api, route):
    gate = Gate()
    api.coordinator.play(*api.byte_ids("\ufffd" * 50), gate, EOS)
    chunks = api.create(route, stream=True, max_tokens=200)
    assert "".join(map(api.text_of, itertools.islice(chunks, 150))) == "\ufffd" * 50
    gate.open()
    assert [api.text_of(chunk) for chunk in chunks] == [""]


def test_a_leading_space_stays(api, serve, load_sentencepiece, route, stream):
    api.coordinator.play(api.ids(" Hello world"), EOS)
    assert api.answer(route, stream).text == " Hello world"

    other = serve(load_sentencepiece())
    ids = other.ids("Hi Hi 🦔!")  # This tokenizer puts a space before the first word.
    other.coordinator.play(*ids, EOS)
    assert other.answer(route, stream).text == " Hi Hi 🦔!"


def test_an_id_beyond_the_tokenizer_has_no_text(serve, load_sentencepiece):
    api = serve(load_sentencepiece())
    api.coordinator.play(299, *api.ids("Hi"), EOS)
    assert api.answer("chat", True) == (" Hi", "stop", 3)


@pytest.mark.parametrize("stop", [["HALT!"], "HALT!", ["one", "two", "HALTED", "four", "HALT!", "six"]])
def test_a_stop_string_does_not_leak(api, route, stream, stop):
    pieces = [api.ids(piece) for piece in ("go H", "AL", "T! x")]
    ids = list(itertools.chain(*pieces))
    used = len(ids) - len(api.ids(" x"))
    for script in (pieces, ids, [ids]):
        api.coordinator.play(*script, Gate())
        assert api.answer(route, stream, stop=stop) == ("go ", "stop", used)
        assert api.coordinator.last.closed.wait(WAIT_S)

    ids = api.ids("go HA")
    api.coordinator.play(*ids)
    assert api.answer(route, stream, stop=stop, max_tokens=len(ids)) == ("go HA", "length", len(ids))


def test_a_stop_string_in_the_last_token_beats_the_limit(api, route, stream):
    api.coordinator.play(*api.ids("hello world"))
    assert api.answer(route, stream, stop="or", max_tokens=2) == ("hello w", "stop", 2)


def test_the_stop_can_be_included_and_is_reported(api):
    api.coordinator.play(*api.ids("hello world"))
    choice = api.create("completions", stop="or", include_stop_str_in_output=True).choices[0]
    assert (choice.text, choice.stop_reason) == ("hello wor", "or")
    (world,) = api.ids(" world")
    choice = api.create("completions", stop_token_ids=[world], include_stop_str_in_output=True).choices[0]
    assert (choice.text, choice.stop_reason) == ("hello world", world)


def test_no_stop_string_applies_within_min_tokens(api, route, stream):
    api.coordinator.play(*api.byte_ids("a.b.c.d"))
    assert api.answer(route, stream, stop=".", min_tokens=2) == ("a.b", "stop", 4)


def test_special_tokens_are_skipped_unless_asked_for(api, route, stream):
    api.coordinator.play(*api.ids("a<|im_start|>b"), EOS)
    assert api.answer(route, stream).text == "ab"
    assert api.answer(route, stream, skip_special_tokens=False).text == "a<|im_start|>b"


def test_the_first_token_takes_no_side_path(api, route, stream):
    h, a = api.byte_ids("HA")
    emoji = api.byte_ids("🦔")
    cases = [
        ([EOS], {}, ("", "stop", 1)),
        ([h, a], {"stop_token_ids": [h]}, ("", "stop", 1)),
        ([h, a], {"stop": "H"}, ("", "stop", 1)),
        ([h, a], {"stop": "HA"}, ("", "stop", 2)),
        ([h, a], {"stop": "HA", "max_tokens": 1}, ("H", "length", 1)),
        ([h, EOS], {"stop": "HA"}, ("H", "stop", 2)),
        ([*emoji, EOS], {}, ("🦔", "stop", 5)),
        (emoji, {"max_tokens": 1}, ("\ufffd", "length", 1)),
        (emoji, {"max_tokens": 2}, ("\ufffd", "length", 2)),
        ([h, a], {"max_tokens": 1}, ("H", "length", 1)),
        ([h, a], {"max_tokens": 2}, ("HA", "length", 2)),
    ]
    for ids, fields, expected in cases:
        for script in (ids, [ids]):
            api.coordinator.play(*script)
            assert api.answer(route, stream, **fields) == expected


def test_each_of_several_eos_ids_stops(serve, sentencepiece_folder, load_sentencepiece, route):
    (sentencepiece_folder / "config.json").write_text(json.dumps({"eos_token_id": 10}))
    (sentencepiece_folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [11, 12]}))
    api = serve(load_sentencepiece(generation_config="vllm"))
    (hi,) = api.ids("Hi")
    for eos in (EOS, 10, 11, 12):
        api.coordinator.play(hi, eos, hi)
        assert api.answer(route, False) == (" Hi", "stop", 2)
    api.coordinator.play(EOS, 10, 11, 12, hi, 13)
    assert api.answer(route, False, ignore_eos=True, max_tokens=6)[1:] == ("length", 6)
    assert api.answer(route, False, ignore_eos=True, stop_token_ids=[hi])[1:] == ("stop", 5)
