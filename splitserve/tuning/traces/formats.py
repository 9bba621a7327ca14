"""Recognises the format of a file, and reads it as a trace."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from paged_engine.core.errors import SetupError
from splitserve.tuning.traces.dates import DAY_S, read_dates
from splitserve.tuning.traces.numbers import is_number, read_lengths, read_numbers
from splitserve.tuning.traces.options import TraceOptions
from splitserve.tuning.traces.sharegpt import is_conversation, read_sharegpt
from splitserve.tuning.traces.table import Column, Table, csv_table, json_table, plain, unit_in_title
from splitserve.tuning.traces.text_file import LineError, is_json, json_records, read_text
from splitserve.tuning.traces.trace import Segment, Trace, TraceRequest

_SECONDS_IN = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "days": DAY_S}
_FORMAT_UNITS = {"mooncake": "ms", "burstgpt": "s"}
_UNIX_TIMES_S = (1e9, 4e9)
"""From 2001 to 2096."""
_SPREADSHEET_DAYS = (36_526, 73_051)
"""From 2000 to 2100, as a spreadsheet counts."""
_LONGEST_SPAN_S = 3650 * DAY_S
_HASHED_TOKENS = 512


def read_trace(
    options: TraceOptions, tokenizer: Callable[[], Tokenizer] | None, default_requests: int
) -> tuple[Trace, bool]:
    """The first requests of `options.trace`, and whether the file gave their times."""
    path = Path(options.trace or "")
    text = read_text(path)
    try:
        if not is_json(text):
            if options.trace_format in ("mooncake", "sharegpt"):
                raise LineError(1, f"--trace-format {options.trace_format} is JSON, and this is not.")
            table = csv_table(text, options)
        else:
            rest = json_records(text)
            if (first := next(rest, None)) is None:
                raise SetupError(f"{path} holds no requests.")
            if options.trace_format in ("azure", "burstgpt", "csv"):
                raise LineError(first[0], f"--trace-format {options.trace_format} is CSV, and this is JSON.")
            records = chain([first], rest)
            if options.trace_format == "sharegpt" or (not options.trace_format and is_conversation(first[1])):
                count = options.num_prompts or default_requests
                return _noting_a_shortfall(
                    read_sharegpt(path.name, records, tokenizer, count), options
                ), False
            table = json_table(records, options)
        return _noting_a_shortfall(_from_table(path, table, options), options), table.time is not None
    except LineError as error:
        raise SetupError(f"{path}, {error}") from None


def _noting_a_shortfall(trace: Trace, options: TraceOptions) -> Trace:
    if len(trace.requests) >= (options.num_prompts or 0):
        return trace
    return replace(trace, notes=(*trace.notes, f"{trace.name} has only {len(trace.requests)} requests."))


def _from_table(path: Path, table: Table, options: TraceOptions) -> Trace:
    if not table.input.cells:
        raise SetupError(f"{path} has a header and no requests.")
    notes: list[str] = []
    times = _times(table.time, table, options, notes) if table.time else [0.0] * len(table.input.cells)
    prompts, outputs = read_lengths(table.input, table.delimiter), read_lengths(table.output, table.delimiter)
    rows = [row for row in range(len(times)) if prompts[row] and outputs[row]]
    if not rows:
        raise SetupError(f"Every request in {path} has a length of 0.")
    if len(rows) < len(times):
        notes.append(f"Requests left out for a length of 0, which marks a failure: {len(times) - len(rows)}.")
    rows = sorted(rows, key=times.__getitem__)[: options.num_prompts]
    start, block = times[rows[0]], cache(lambda id: Segment(id, _HASHED_TOKENS))
    if table.time and not times[rows[-1]] - start < _LONGEST_SPAN_S:
        line = table.time.lines[rows[0]]
        raise table.time.error(rows[-1], f"is over ten years after line {line}. Check both, and --time-unit.")
    requests = [
        TraceRequest(
            round(times[row] - start, 6),
            prompts[row],
            outputs[row],
            _prefix(table.hash_ids[row], prompts[row], table.input.lines[row], block)
            if table.hash_ids
            else (),
        )
        for row in rows
    ]
    return Trace(path.name, requests, notes=tuple(notes))


def _times(column: Column, table: Table, options: TraceOptions, notes: list[str]) -> list[float]:
    if not is_number(column.cells[0]):
        times = read_dates(column)
        if len(set(times)) < len(times) and not any(time % 1 for time in times):
            notes.append("The times are whole seconds, so the requests of each second arrive together.")
        return times
    numbers = read_numbers(column, table.delimiter)
    kind = options.trace_format or _recognise(table)
    unit = (
        options.time_unit or unit_in_title(column.title) or _unit_by_size(numbers) or _FORMAT_UNITS.get(kind)
    )
    if unit is None:
        low, high = min(numbers), max(numbers)
        if _SPREADSHEET_DAYS[0] <= low and high < _SPREADSHEET_DAYS[1]:
            raise column.error(0, "may be a spreadsheet's count of days. Give --time-unit days, or s or ms.")
        if high > _UNIX_TIMES_S[0]:
            raise column.error(numbers.index(high), "is in no unit that can be recognised. Give --time-unit.")
        notes.append(f"The times were read as seconds, {high - low:g} in all. If not, give --time-unit.")
    start, seconds = min(numbers), _SECONDS_IN[unit or "s"]
    return [(number - start) * seconds for number in numbers]


def _recognise(table: Table) -> str:
    titles = plain(table.input.title), plain(table.output.title)
    if titles == ("inputlength", "outputlength") and table.delimiter is None:
        return "mooncake"
    return "burstgpt" if titles == ("requesttokens", "responsetokens") else "csv"


def _unit_by_size(numbers: list[float]) -> str | None:
    """That in which all are Unix times of this century."""
    (earliest, latest), low, high = _UNIX_TIMES_S, min(numbers), max(numbers)
    units = ((unit, _SECONDS_IN[unit]) for unit in ("s", "ms", "us", "ns"))
    return next(
        (unit for unit, seconds in units if earliest <= low * seconds and high * seconds < latest), None
    )


def _prefix(ids: Any, tokens: int, line: int, block: Callable[[int], Segment]) -> tuple[Segment, ...]:
    if ids is None:
        return ()
    if not isinstance(ids, list) or not all(type(id) in (int, float) and id % 1 == 0 for id in ids):
        raise LineError(line, "hash_ids is not a list of whole numbers.")
    if len(ids) > math.ceil(tokens / _HASHED_TOKENS):
        raise LineError(
            line,
            f"{len(ids)} hash_ids are too many for {tokens} tokens, as each stands for {_HASHED_TOKENS}.",
        )
    ids = list(map(int, ids))  # a table library may have written 14.0
    whole, rest = divmod(tokens, _HASHED_TOKENS)
    return (*map(block, ids[:whole]), *(Segment(id, rest) for id in ids[whole:]))
