"""Columns of numbers, in any country's spelling. A column that has two readings is refused."""

import re
from itertools import pairwise

from splitserve.traces.table import Column

MOST_TOKENS = 10**8

_SPACES = " \xa0\u202f\u2009'\u2019_"
_ROUNDED = re.compile(r"[+-]?\d(?:[.,](\d*))?[eE]\+?(\d{1,3})")
_ROUNDED_FROM_EXPONENT = 5
"""A spreadsheet shows a number with an exponent once it is too wide, and saves only what it shows."""


def _pattern(point: str, groups: str) -> re.Pattern[str]:
    whole = rf"\d+|[1-9]\d{{0,2}}(?:[{groups}{_SPACES}]\d{{2,3}})*[{groups}{_SPACES}]\d{{3}}"
    return re.compile(rf"[+-]?(?:(?:{whole})(?:[{point}]\d*)?|[{point}]\d+)(?:[eE][+-]?\d{{1,2}})?", re.ASCII)


_SPELLINGS = {
    point: (_pattern(point, groups), str.maketrans(point, ".", groups + _SPACES))
    for point, groups in (".,", ",.")
}


def is_number(cell: str) -> bool:
    return any(pattern.fullmatch(cell) for pattern, _ in _SPELLINGS.values())


def read_lengths(column: Column, delimiter: str | None) -> list[int]:
    readings = _readings(column)
    whole = {point: values for point, values in readings.items() if all(map(float.is_integer, values))}
    # 1.234 beside 987 is a thousand and more. With no such neighbour it may as well be a mean.
    if len(readings) == 2 and (marked := _first_difference(*readings.values())) is not None:
        mark = "." if "." in column.cells[marked] else ","
        bare = [len(cell) for cell in column.cells if cell.isdigit()]
        if (bare and max(bare) <= 3) or mark == delimiter:
            whole = {point: values for point, values in whole.items() if point != mark}
        elif mark == "." and delimiter in (",", None) and mark in whole:
            whole = {mark: whole[mark]}
        else:
            raise _ambiguous(column, marked)
    values = next(iter((whole or readings).values()))
    for row, value in enumerate(values):
        if not (value.is_integer() and 0 <= value <= MOST_TOKENS):
            raise column.error(row, f"is not a whole number of tokens from 0 to {MOST_TOKENS:,}.")
    return list(map(int, values))


def read_numbers(column: Column, delimiter: str | None) -> list[float]:
    readings = _readings(column)
    if len(readings) == 1 or (marked := _first_difference(*readings.values())) is None:
        return next(iter(readings.values()))
    in_order = [values for values in readings.values() if all(a <= b for a, b in pairwise(values))]
    if len(in_order) == 1:
        return in_order[0]
    if delimiter in (",", None) and "." in column.cells[marked]:
        return readings["."]
    raise _ambiguous(column, marked)


def _readings(column: Column) -> dict[str, list[float]]:
    """The values under each decimal mark that suits every cell."""
    cells = column.cells
    joined = "".join(cells)
    if joined.isascii() and joined.isdigit() and all(cells):
        return {".": list(map(float, cells))}
    if "e" in joined or "E" in joined:
        _refuse_rounded(column)
    readings, misfits = {}, []
    for point, (pattern, table) in _SPELLINGS.items():
        misfit = next((row for row, cell in enumerate(cells) if not pattern.fullmatch(cell)), None)
        if misfit is None:
            readings[point] = [float(cell.translate(table)) for cell in cells]
        else:
            misfits.append(misfit)
    if not readings:
        row = max(misfits)
        mixed = "has another decimal mark than the rows above."
        raise column.error(row, mixed if is_number(cells[row]) else "is not a number.")
    return readings


def _refuse_rounded(column: Column) -> None:
    for row, cell in enumerate(column.cells):
        match = _ROUNDED.fullmatch(cell)
        if match and int(match[2]) >= _ROUNDED_FROM_EXPONENT and len(match[1] or "") < int(match[2]):
            raise column.error(row, "has lost its last digits. Export it again as a plain number.")


def _first_difference(one: list[float], other: list[float]) -> int | None:
    return next((row for row, (a, b) in enumerate(zip(one, other, strict=True)) if a != b), None)


def _ambiguous(column: Column, row: int) -> Exception:
    return column.error(
        row,
        "may hold a decimal mark or a thousands separator. Save it as plain numbers, with commas between.",
    )
