"""Finds the columns of times and lengths in a CSV file or in JSON records."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any, NamedTuple

from splitserve.traces.options import TraceOptions
from splitserve.traces.records import LineError, quoted

_DELIMITERS = ",;\t|"
_MOST_TITLE_LINES, _TITLE_CHARACTERS = 50, 1 << 16
_JSON_LINE = re.compile(r'^ *(\[\s*)?\{\s*"\w', re.MULTILINE)
_UNITS = {
    "s": "s|secs?|seconds",
    "ms": "ms|millis(econds)?",
    "us": "us|micros(econds)?",
    "ns": "ns|nanos(econds)?",
}
_UNIT = f"({'|'.join(_UNITS.values())}|utc)"
_COUNT = r"(tokens?|tokencount|toks|len|length|size)+"
_TIME = r"(timestamp|ts|t|time|datetime|arrival|arrived|created|start|started|received|sent|offset)"
_SUMMARY = re.compile(r"((grand |sub)?totals?|average):?", re.IGNORECASE)
_RECOGNISED = {
    "time": re.compile(rf"(request|unix|epoch)?{_TIME}(at|time|timestamp)?(in)?{_UNIT}?"),
    "input": re.compile(rf"(num|n)?(input|prompt|context|request|prefill|in){_COUNT}|tokensin|isl|input"),
    "output": re.compile(
        rf"(num|n)?(output|completion|generated|response|decode|reply|out){_COUNT}|tokensout|osl|output"
    ),
}


@dataclass
class Column:
    title: str
    lines: list[int]
    delimiter: str | None
    """None for JSON."""
    cells: list[str] = field(default_factory=list)

    def error(self, row: int, cause: str) -> LineError:
        cell = self.cells[row]
        what = f"{quoted(cell)} under {quoted(self.title)} {cause}"
        return LineError(self.lines[row], what if cell else f"there is nothing under {quoted(self.title)}.")


class Table(NamedTuple):
    time: Column | None
    input: Column
    output: Column
    hash_ids: list[Any]
    """None for each row that has none."""


def normalised(title: str) -> str:
    return re.sub(r"[\W_]", "", title.casefold().replace("\u03bc", "u"))


def unit_in_title(title: str) -> str | None:
    """As in `arrival_ms` or `Time (s)`. A mere plural, as in `timestamps`, names none."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+", re.sub("[\u00b5\u03bc]", "u", title))
    last = words[-1].lower() if len(words) > 1 else ""
    return next((unit for unit, names in _UNITS.items() if re.fullmatch(names, last)), None)


def csv_table(text: str, options: TraceOptions) -> Table:
    delimiter, header_line, header = _find_header(text, options)
    if not _matches(header, "input", options) and (start := _JSON_LINE.search(text, 0, _TITLE_CHARACTERS)):
        line = text.count("\n", 0, start.start()) + 1
        raise LineError(1, f"this is not JSON, and line {line} is. Remove what comes before the JSON.")
    places = _places(header, header_line, options)
    width = max(index for index, title in enumerate(header) if title) + 1
    lines: list[int] = []
    columns = {role: Column(header[index], lines, delimiter) for role, index in places.items()}
    wanted = [(columns[role].cells.append, index) for role, index in places.items()]
    titles = list(map(normalised, header[:width]))
    for line, row in _rows(text, delimiter):
        first = row[0].strip("\ufeff\x1a \t\xa0") if row else ""
        # A comment is one cell long. An error such as #VALUE! has neighbours.
        if line <= header_line or (first[:1] in ("", "#") and not "".join(row[1:]).strip()):
            continue
        if first == header[0] and list(map(normalised, row[:width])) == titles:  # files that were joined
            continue
        if len(row) > width and "".join(row[width:]).strip():
            raise LineError(
                line,
                f"it has {len(row)} cells and the header has {width}. "
                f"A cell that holds {delimiter!r}, such as a number with a separator, needs quotes.",
            )
        if _SUMMARY.fullmatch(first):
            raise LineError(line, f"{quoted(first)} begins a summary, and not a request. Remove the row.")
        if len(row) < width:
            row += [""] * (width - len(row))
        lines.append(line)
        for append, index in wanted:
            append(row[index].strip())
    return _table(columns, [None] * len(lines))


def json_table(records: Iterator[tuple[int, dict[str, Any]]], options: TraceOptions) -> Table:
    first_line, first = next(records)
    header = list(first)
    lines: list[int] = []
    places = _places(header, first_line, options)
    columns = {role: Column(header[index], lines, None) for role, index in places.items()}
    hash_key = next((key for key in header if normalised(key) == "hashids"), "hash_ids")
    hash_ids = []
    for line, record in chain([(first_line, first)], records):
        lines.append(line)
        hash_ids.append(record.get(hash_key))
        for column in columns.values():
            value = record.get(column.title)
            column.cells.append("" if value is None else str(value).strip())
    return _table(columns, hash_ids)


def _table(columns: dict[str, Column], hash_ids: list[Any]) -> Table:
    time = columns.get("time")
    if time and (date := columns.get("date")):
        pairs = zip(date.cells, time.cells, strict=True)
        time.cells = [f"{day} {clock}" if ":" in clock[:3] else clock for day, clock in pairs]
    return Table(time, columns["input"], columns["output"], hash_ids)


def _rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    # The csv module's limit on a cell is one for the whole process, and a log may hold whole prompts.
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    line = 1
    try:
        for row in reader:
            yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        raise LineError(line, f"a quotation mark is out of place or not closed ({error}).") from None


def _find_header(text: str, options: TraceOptions) -> tuple[str, int, list[str]]:
    """The early line with the most columns that we know, or else the first with the most cells."""
    candidates = []
    for number, line in enumerate(islice(io.StringIO(text[:_TITLE_CHARACTERS]), _MOST_TITLE_LINES), 1):
        for delimiter in _DELIMITERS:
            row = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            cells = [cell.strip() for cell in row]
            known = sum(bool(_matches(cells, role, options)) for role in _RECOGNISED)
            candidates.append(((known, sum(map(bool, cells))), (delimiter, number, cells)))
    return max(candidates, key=lambda candidate: candidate[0])[1]


def _matches(header: Sequence[str], role: str, options: TraceOptions) -> list[int]:
    if name := getattr(options, f"{role}_column"):
        alike = [i for i, title in enumerate(header) if title and normalised(title) == normalised(name)]
        return [index for index in alike if header[index] == name] or alike
    return [index for index, title in enumerate(header) if _RECOGNISED[role].fullmatch(normalised(title))]


def _places(header: Sequence[str], line: int, options: TraceOptions) -> dict[str, int]:
    places = {role: _place(header, line, role, options) for role in ("input", "output")}
    if places["input"] == places["output"]:
        raise LineError(line, f"{quoted(header[places['input']])} cannot hold both lengths.")
    only_lengths = sum(map(bool, header)) == len(places) and not options.time_column
    if only_lengths or (options.time_column or "").lower() == "none":
        return places
    dates = [index for index, title in enumerate(header) if normalised(title) in ("date", "day")]
    if dates and not options.time_column and not _matches(header, "time", options):
        return places | {"time": dates[0]}
    places["time"] = _place(header, line, "time", options)
    if dates and dates[0] != places["time"]:
        places["date"] = dates[0]
    return places


def _place(header: Sequence[str], line: int, role: str, options: TraceOptions) -> int:
    found = _matches(header, role, options)
    if len(found) == 1:
        return found[0]
    flag, name = f"--{role}-column", getattr(options, f"{role}_column")
    holds = {"time": "arrival times", "input": "prompt lengths", "output": "reply lengths"}[role]
    if found:
        titles = _listed(header[index] for index in found)
        raise LineError(line, f"each of {titles} may hold the {holds}. Name one with {flag}, or remove one.")
    if name:
        raise LineError(line, f"{flag} {quoted(name)} is not among the columns: {_listed(header)}.")
    otherwise = f", or draw the times with {flag} none" if role == "time" else ""
    raise LineError(
        line, f"no column of {holds} was recognised among {_listed(header)}. Name it with {flag}{otherwise}."
    )


def _listed(titles: Iterable[str]) -> str:
    return ", ".join(map(quoted, islice(filter(None, titles), 20)))
