"""The detokeniser and the stop matcher against slow, obvious oracles."""

import random

from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer

from splitserve.models.checkpoint.checkpoint import Checkpoint
from splitserve.options import EngineOptions
from splitserve.text.detokenizer import Detokenizer
from splitserve.text.stop_strings import StopMatcher

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=400)


def detokenize(model, ids, skip_special_tokens=False):
    detokenizer = Detokenizer(model.tokenizer, skip_special_tokens=skip_special_tokens)
    return "".join(map(detokenizer.push, ids)) + detokenizer.flush()


def test_byte_level_text_equals_the_tokenizers_own_even_when_invalid(smollm):
    oracle = Tokenizer.from_file(str(Checkpoint.open(EngineOptions()).tokenizer_folder / "tokenizer.json"))
    everything = list(range(smollm.vocab_size))
    assert detokenize(smollm, everything) == oracle.decode(everything, skip_special_tokens=False)
    rng = random.Random(0)
    for _ in range(2000):
        # The first 260 ids are special tokens and single bytes.
        ids = [rng.randrange(rng.choice((260, smollm.vocab_size))) for _ in range(rng.randrange(12))]
        skip = rng.random() < 0.5
        assert detokenize(smollm, ids, skip) == oracle.decode(ids, skip_special_tokens=skip)


def test_byte_fallback_text_round_trips(load_sentencepiece):
    model = load_sentencepiece()
    rng = random.Random(0)
    for _ in range(500):
        text = "H" + "".join(rng.choices(["Hi", " ", " Hi", "\n", "ü", "雨", "🦔", "\ufffd", "<0x41>"], k=8))
        assert detokenize(model, model.tokenizer.encode(text, add_special_tokens=False)) == " " + text


def cut_at_first_stop(text, stops, include_stop):
    for end in range(len(text) + 1):
        if ending := [stop for stop in stops if text[:end].endswith(stop)]:
            stop = max(ending, key=len)
            return text[: end if include_stop else end - len(stop)], stop
    return text, None


@seeded
@given(
    pieces=st.lists(st.text("abc", max_size=4), max_size=8),
    stops=st.lists(st.text("abc", min_size=1, max_size=5), min_size=1, max_size=3),
    include_stop=st.booleans(),
)
def test_the_matcher_stops_where_the_oracle_does_and_holds_back_no_more_than_it_must(
    pieces, stops, include_stop
):
    matcher = StopMatcher(tuple(stops), include_stop=include_stop)
    seen = shown = ""
    for piece in pieces:
        seen += piece
        shown += matcher.push(piece)
        if matcher.matched is not None:
            break
        doubtful = min(i for i in range(len(seen) + 1) if any(stop.startswith(seen[i:]) for stop in stops))
        assert shown == seen[:doubtful]
    assert (shown + matcher.flush(), matcher.matched) == cut_at_first_stop(
        "".join(pieces), stops, include_stop
    )
