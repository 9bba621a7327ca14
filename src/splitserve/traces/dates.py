"""A column of dates and times, in any common spelling. One that has two readings is refused."""

import re
from contextlib import suppress
from datetime import datetime
from itertools import pairwise

from splitserve.traces.table import Column

DAY_S = 86_400

_MOMENT = re.compile(
    r"(?P<date>.*?)[\sT,_]*(?<!\d)(?P<hour>\d\d?):(?P<minute>[0-5]\d)(?::(?P<second>[0-6]\d))?"
    r"(?P<fraction>[.,]\d+)?\s*(?:(?P<half>[AP])\.?M\.?)?\s*"
    r"(?P<zone>Z|UTC|GMT)?\s*(?:(?P<sign>[+-])(?P<hours>\d\d?):?(?P<minutes>\d\d)?)?(?: UTC)?",
    re.IGNORECASE,
)
_LONGEST_MOMENT = 80
_FILLER = re.compile(r"\b(mon|tue|wed|thu|fri|sat|sun)[a-z]*|\bat\b|(?<=\d)(st|nd|rd|th)\b", re.IGNORECASE)
_CERTAIN = ("%Y %m %d", "%Y%m%d", "%Y %b %d", "%d %b %Y", "%b %d %Y", "%d %b %y", "%b %d %y")
_ORDERS = (("%d %m %Y", "%d %m %y"), ("%m %d %Y", "%m %d %y"), ("%y %m %d",))
_HOUR_S = 3600
_REPEATED_HOURS = (22, 23, 0, 1, 2, 3)
"""Clocks are put back at night."""
_DISORDER_S = 300
"""A log that is written as requests end is out of order by up to this."""
_ROWS_FOR_EACH_JUMP = 100
_EXPORT_AGAIN = "Export it again in the form 2024-01-31 18:15:46.680."


def read_dates(column: Column) -> list[float]:
    """In seconds from the start of the earliest day."""
    dates, seconds, zoned = [], [], None
    for row, cell in enumerate(column.cells):
        match = _MOMENT.fullmatch(cell) if len(cell) <= _LONGEST_MOMENT else None
        if match is None:
            raise column.error(row, f"is not a date with a time of day. {_EXPORT_AGAIN}")
        if match["second"] is None:
            lost = "date and hour" if match["fraction"] else "seconds"
            raise column.error(row, f"has lost its {lost}, as spreadsheets save times. {_EXPORT_AGAIN}")
        if int(match["hour"]) > (12 if match["half"] else 23):
            raise column.error(row, "is not a time of day.")
        has_zone = bool(match["zone"] or match["sign"])
        if zoned not in (None, has_zone):
            raise column.error(row, f"has {'a' if has_zone else 'no'} time zone, unlike the rows above.")
        zoned = has_zone
        dates.append(match["date"])
        seconds.append(_seconds(match))
    if len(set(seconds)) < len(seconds) and len(seconds) > 2 and not any(time % 60 for time in seconds):
        raise column.error(0, f"is a whole minute, like all below it: the seconds are lost. {_EXPORT_AGAIN}")
    if not any(dates):
        for row, (earlier, later) in enumerate(pairwise(seconds), 1):
            if abs(later - earlier) > DAY_S / 2:
                raise column.error(row, f"has no date, and may be on another day. {_EXPORT_AGAIN}")
    else:
        days = _days(column, dates)
        seconds = [days[date] * DAY_S + time for date, time in zip(dates, seconds, strict=True)]
    if not zoned:
        check_summer_time(column, seconds)
    return seconds


def check_summer_time(column: Column, seconds: list[float]) -> None:
    """Refuses local times, counted from a midnight, that are in order but for an hour that comes twice."""
    steps = [later - earlier for earlier, later in pairwise(seconds)]
    direction = -1 if sum(step < 0 for step in steps) > sum(step > 0 for step in steps) else 1
    jumps = [row for row, step in enumerate(steps, 1) if direction * step < -_DISORDER_S]
    if len(jumps) > 1 + len(steps) // _ROWS_FOR_EACH_JUMP:
        return  # the rows are in no order
    for row in jumps:
        hour = min(seconds[row - 1 : row + 1]) % DAY_S // _HOUR_S
        if hour in _REPEATED_HOURS and (back_s := abs(steps[row - 1])) <= _HOUR_S + _DISORDER_S:
            raise column.error(
                row,
                f"is {back_s / 60:.0f} minutes out of order, as when summer time ends. Export the "
                "times in UTC or with their offsets. If no clock was changed, sort the rows by time.",
            )


def _seconds(match: re.Match[str]) -> float:
    hour = int(match["hour"])
    if match["half"]:
        hour = hour % 12 + (12 if match["half"] in "pP" else 0)
    minutes = 60 * hour + int(match["minute"])
    if match["sign"]:
        minutes -= int(match["sign"] + "1") * (60 * int(match["hours"]) + int(match["minutes"] or 0))
    fraction = match["fraction"]
    return 60 * minutes + int(match["second"]) + (float("." + fraction[1:]) if fraction else 0.0)


def _days(column: Column, dates: list[str]) -> dict[str, int]:
    """Only the distances between days matter, so orders of day and month that agree on them are as one."""
    distinct = list(dict.fromkeys(dates))
    readings, misfits = [], []
    for order in _ORDERS:
        days = {}
        for date in distinct:
            if (day := _day(date, order)) is None:
                misfits.append(dates.index(date))
                break
            days[date] = day
        else:
            readings.append({date: day - days[distinct[0]] for date, day in days.items()})
    if not readings:
        raise column.error(max(misfits), f"is not a date, or not in the order of the others. {_EXPORT_AGAIN}")
    for date in distinct:
        if len({reading[date] for reading in readings}) > 1:
            raise column.error(dates.index(date), f"does not show which number is the day. {_EXPORT_AGAIN}")
    return readings[0]


def _day(date: str, order: tuple[str, ...]) -> int | None:
    words = re.findall(r"\d+|[^\W\d_]+", _FILLER.sub(" ", date))
    text = " ".join(word if word.isdigit() else word[:3] for word in words)
    if re.fullmatch(r"\d\d?\. ?\d\d?\. ?\d{4}", date):  # no country writes the month first with dots
        order = _ORDERS[0]
    for spelling in (*_CERTAIN, *order):
        with suppress(ValueError):
            return datetime.strptime(text, spelling).toordinal()
    return None
