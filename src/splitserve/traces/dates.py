"""A column of dates and times. dateutil reads the spellings, and what it could only guess is refused."""

import re
from datetime import datetime
from functools import cache, partial
from itertools import pairwise, takewhile

from dateutil.parser import parse

from splitserve.traces.table import Column

DAY_S = 86_400

# dateutil is slow and drops nanoseconds, so it is given only the day and the minute, which rows share.
_PARTS = re.compile(
    r"(?P<date>.*?)[\sT,_]*(?<!\d)(?P<minute>\d\d?:[0-5]\d)(?::(?P<second>[0-6]\d))?(?:[.,](?P<fraction>\d+))?"
    r"\s*(?:(?P<half>[AP])\.?M\.?)?\s*(?P<utc>Z|UTC|GMT)?\s*(?P<offset>[+-][\d:]{1,5})?(?: UTC)?",
    re.IGNORECASE,
)
_LONGEST_CELL = 80
_ORDERS = ("dmy", "mdy", "ymd")
_UNLIKE_DAYS = (datetime(1970, 1, 1), datetime(1972, 3, 3))
_HOUR_S = 3600
_REPEATED_HOURS = (22, 23, 0, 1, 2, 3)
"""Clocks are put back at night."""
_DISORDER_S = 300
"""A log that is written as requests end is out of order by up to this."""
_ROWS_FOR_EACH_JUMP = 100
_EXPORT_AGAIN = "Export it again in the form 2024-01-31 18:15:46.680."


def read_dates(column: Column) -> list[float]:
    """In seconds from the start of the first row's day."""
    dates, seconds, zoned, minute_s = [], [], None, cache(_minute_s)
    for row, cell in enumerate(column.cells):
        if len(cell) > _LONGEST_CELL or not (match := _PARTS.fullmatch(cell)):
            raise column.error(row, f"is not a date with a time of day. {_EXPORT_AGAIN}")
        date, minute, second, fraction, half, utc, offset = match.groups("")
        if not second:
            lost = "date and hour" if fraction else "seconds"
            raise column.error(row, f"has lost its {lost}, as spreadsheets save times. {_EXPORT_AGAIN}")
        if zoned not in (None, has_zone := bool(utc or offset)):
            raise column.error(row, f"has {'a' if has_zone else 'no'} time zone, unlike the rows above.")
        zoned = has_zone
        dates.append(date)
        try:
            seconds.append(minute_s(minute, half, offset) + int(second) + float(f"0.{fraction}"))
        except ValueError:
            raise column.error(row, "is not a time of day.") from None
    if len(set(seconds)) < len(seconds) and len(seconds) > 2 and not any(time % 60 for time in seconds):
        raise column.error(0, f"is a whole minute, like all below it: the seconds are lost. {_EXPORT_AGAIN}")
    if any(dates):
        seconds = [day * DAY_S + time for day, time in zip(_days(column, dates), seconds, strict=True)]
    else:
        for row, (earlier, later) in enumerate(pairwise(seconds), 1):
            if abs(later - earlier) > DAY_S / 2:
                raise column.error(row, f"has no date, and may be on another day. {_EXPORT_AGAIN}")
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


def _minute_s(minute: str, half: str, offset: str) -> float:
    """From midnight in UTC, which a time with no offset is taken to be in."""
    return parse(f"{minute} {half} {offset or 'Z'}", default=_UNLIKE_DAYS[0]).timestamp()


def _days(column: Column, dates: list[str]) -> list[int]:
    """Only the distances between days matter, so orders of day and month that agree on them are as one."""
    distinct = list(dict.fromkeys(dates))
    tried = [list(takewhile(bool, (_day(date, order) for date in distinct))) for order in _ORDERS]
    if (fitting := max(map(len, tried))) < len(distinct):
        row = dates.index(distinct[fitting])
        raise column.error(row, f"is not a date, or not in the order of the others. {_EXPORT_AGAIN}")
    distances = {}
    for index, date in enumerate(distinct):
        distances[date], *others = {days[index] - days[0] for days in tried if len(days) == fitting}
        if others:
            raise column.error(dates.index(date), f"does not show which number is the day. {_EXPORT_AGAIN}")
    return [distances[date] for date in dates]


def _day(date: str, order: str) -> int:
    """Its ordinal, or 0. dateutil fills in missing parts and takes an order as a hint: both are checked."""
    words = [word if word.isdigit() else word[:3] for word in re.findall(r"\d+|[^\W\d_]+", date)]
    numbers = [word for word in words if word.isdigit()]
    if len(numbers) > 3 or any(len(number) not in (1, 2, 4, 8) for number in numbers):
        return 0
    if len(numbers) < 3 or len(numbers[0]) == 4:  # the month is named, or the year leads
        order = ""
    elif re.fullmatch(r"\d\d?\. ?\d\d?\. ?\d{4}", date):  # no country writes the month first with dots
        order = "dmy"
    read = partial(parse, " ".join(words), dayfirst=order == "dmy", yearfirst=order == "ymd")
    try:
        day, again = (read(default=default) for default in _UNLIKE_DAYS)
        in_order = not order or [int(numbers[order.index(part)]) for part in "dm"] == [day.day, day.month]
    except (ValueError, OverflowError):
        return 0
    return day.toordinal() if day == again and in_order else 0
