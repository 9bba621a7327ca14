"""ShareGPT's conversations, of which the first question and its answer make a request."""

from collections.abc import Callable, Iterator
from typing import Any

from tokenizers import Tokenizer

from splitserve.errors import SetupError
from splitserve.traces.records import LineError
from splitserve.traces.table import normalised
from splitserve.traces.trace import Trace, TraceRequest

_LISTS = ("conversations", "conversation", "messages")
_ASKERS, _ANSWERERS = ("human", "user"), ("gpt", "assistant", "chatgpt", "bard", "bing")


def is_conversation(record: dict[str, Any]) -> bool:
    return isinstance(_field(record, _LISTS), list)


def read_sharegpt(
    name: str,
    records: Iterator[tuple[int, dict[str, Any]]],
    tokenizer: Callable[[], Tokenizer] | None,
    count: int,
) -> Trace:
    if tokenizer is None:
        raise SetupError(f"{name} holds text, whose lengths need a model's tokenizer.")
    exchanges, skipped = [], 0
    for line, record in records:
        if exchange := _first_exchange(line, record):
            exchanges.append(exchange)
            if len(exchanges) == count:
                break
        else:
            skipped += 1
    if not exchanges:
        raise SetupError(f"No conversation in {name} has a question that is followed by an answer.")
    texts = [text for exchange in exchanges for text in exchange]
    lengths = [max(len(each.ids), 1) for each in tokenizer().encode_batch(texts, add_special_tokens=False)]
    requests = [TraceRequest(0.0, *pair) for pair in zip(lengths[::2], lengths[1::2], strict=True)]
    notes = (f"Conversations left out for having no answered question: {skipped}.",) if skipped else ()
    return Trace(name, requests, texts=texts[::2], notes=notes)


def _first_exchange(line: int, record: dict[str, Any]) -> tuple[str, str] | None:
    turns = _field(record, _LISTS)
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise LineError(line, "the record has no list of 'conversations', each with 'from' and 'value'.")
    question = None
    for turn in turns:
        speaker = str(_field(turn, ("from", "role"))).strip().lower()
        text = _field(turn, ("value", "content"))
        if not isinstance(text, str) or not text.strip():
            continue
        text = text.encode(errors="replace").decode()  # JSON can spell half of a surrogate pair
        if speaker in _ASKERS:
            question = text
        elif speaker in _ANSWERERS and question:
            return question, text
    return None


def _field(record: dict[str, Any], names: tuple[str, ...]) -> Any:
    return next((value for key, value in record.items() if normalised(key) in names), None)
