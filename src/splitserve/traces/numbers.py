"""Columns of numbers, in any country's spelling. A column that could mean two things is refused."""

import re
from itertools import takewhile

from splitserve.traces.table import Column

MOST_TOKENS = 10**8

_SPACES = " \xa0\u202f\u2009'\u2019_"
_ROUNDED = re.compile(r"[+-]?\d(?:[.,](\d*))?[eE]\+?(\d{1,3})")
_ROUNDED_FROM_EXPONENT = 5
"""A spreadsheet shows a number with an exponent once it is too wide, and saves only what it shows."""
_AMBIGUOUS = (
    "may hold a decimal mark or a thousands separator. Save it as plain numbers, with commas between."
)


def _pattern(point: str, groups: str) -> re.Pattern[str]:
    whole = rf"\d+|[1-9]\d{{0,2}}(?:[{groups}{_SPACES}]\d{{2,3}})*[{groups}{_SPACES}]\d{{3}}"
    return re.compile(rf"[+-]?(?:(?:{whole})(?:[{point}]\d*)?|[{point}]\d+)(?:[eE][+-]?\d{{1,2}})?", re.ASCII)


_SPELLINGS = {
    point: (_pattern(point, groups), str.maketrans(point, ".", groups + _SPACES))
    for point, groups in (".,", ",.")
}


def is_number(cell: str) -> bool:
    return any(pattern.fullmatch(cell) for pattern, _ in _SPELLINGS.values())


def read_lengths(column: Column) -> list[int]:
    by_point = _parse(column)
    whole = {point: values for point, values in by_point.items() if all(map(float.is_integer, values))}
    # 1.234 beside 987 is a thousand and more. With no such neighbour it may as well be a mean.
    if (marked := _first_difference(by_point)) is not None:
        mark = "." if "." in column.cells[marked] else ","
        bare = [len(cell) for cell in column.cells if cell.isdigit()]
        if (bare and max(bare) <= 3) or mark == column.delimiter:
            whole.pop(mark, None)
        elif mark == "." and column.delimiter in (",", None) and mark in whole:
            whole.pop(",", None)
        else:
            raise column.error(marked, _AMBIGUOUS)
    values = next(iter((whole or by_point).values()))
    for row, value in enumerate(values):
        if not (value.is_integer() and 0 <= value <= MOST_TOKENS):
            raise column.error(row, f"is not a whole number of tokens from 0 to {MOST_TOKENS:,}.")
    return list(map(int, values))


def read_numbers(column: Column) -> list[float]:
    by_point = _parse(column)
    if (marked := _first_difference(by_point)) is None:
        return next(iter(by_point.values()))
    in_order = [values for values in by_point.values() if values == sorted(values)]
    if len(in_order) == 1:
        return in_order[0]
    if column.delimiter in (",", None) and "." in column.cells[marked]:
        return by_point["."]
    raise column.error(marked, _AMBIGUOUS)


def _parse(column: Column) -> dict[str, list[float]]:
    """The values under each decimal mark that suits every cell."""
    cells = column.cells
    joined = "".join(cells)
    if joined.isascii() and joined.isdigit() and all(cells):
        return {".": list(map(float, cells))}
    for row, match in enumerate(map(_ROUNDED.fullmatch, cells if "e" in joined.lower() else ())):
        if match and int(match[2]) >= _ROUNDED_FROM_EXPONENT and len(match[1] or "") < int(match[2]):
            raise column.error(row, "has lost its last digits. Export it again as a plain number.")
    tried = {
        point: [float(cell.translate(table)) for cell in takewhile(pattern.fullmatch, cells)]
        for point, (pattern, table) in _SPELLINGS.items()
    }
    if (row := max(map(len, tried.values()))) < len(cells):
        mixed = "has another decimal mark than the rows above."
        raise column.error(row, mixed if is_number(cells[row]) else "is not a number.")
    return {point: values for point, values in tried.items() if len(values) == len(cells)}


def _first_difference(by_point: dict[str, list[float]]) -> int | None:
    pairs = zip(by_point.get(".", ()), by_point.get(",", ()), strict=False)
    return next((row for row, (one, other) in enumerate(pairs) if one != other), None)
