"""Parses dates for every source. The result never depends on the machine's time zone or on today's date."""

import contextlib
import functools
import re
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta

from dateutil import parser, tz

from pipelines.dataset.errors import DataError, quoted

DAY_FIRST = "day-first"
MONTH_FIRST = "month-first"
DATE_ORDERS = (DAY_FIRST, MONTH_FIRST)

_MAX_DATE_LENGTH = 100
_DATES_SAMPLED = 1000
_PLACEHOLDERS = {
    "",
    "-",
    "null",
    "none",
    "nan",
    "nat",
    "na",
    "n/a",
    "#n/a",
    "\\n",
    "0",
    "0000-00-00",
    "0000-00-00 00:00:00",
}
_NUMBER = re.compile(r"(\d+)(?:[.,](\d*))?", re.ASCII)
# A date such as 01/02/2024. The groups are its first number, its separator and its second number.
_DAY_AND_MONTH = re.compile(r"(?<![\d/.:-])(\d\d?)([/. -]) ?(\d\d?)\2 ?(?:\d{4}|\d\d)(?![\d:])", re.ASCII)
# To dateutil, GMT+2 is two hours behind Greenwich. To everyone who writes it in a table, it is ahead.
# Without the name, dateutil reads the offset that way too.
_ZONE_NAME_BEFORE_OFFSET = re.compile(r"\b(?:GMT|UTC)(?= ?[+-]\d)", re.IGNORECASE)
_ZONE_HOURS = {"EST": -5, "EDT": -4, "CST": -6, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7}
_ZONE_HOURS |= {"UT": 0, "WET": 0, "WEST": 1, "BST": 1, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3, "JST": 9}
_UNIX_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_SPREADSHEET_EPOCH = datetime(1899, 12, 30, tzinfo=UTC)


class BadDate(ValueError):
    """The text names no date."""


class AmbiguousDate(BadDate):
    """The day and the month could be either way round."""


class _FixedCentury(parser.parserinfo):
    """Reads a two-digit year as one from 1969 to 2068. By itself, dateutil would go by today's date."""

    def convertyear(self, year: int, century_specified: bool = False) -> int:
        if century_specified or year >= 100:
            return year
        return year + (1900 if year >= 69 else 2000)


_DATEUTIL_PARSER = parser.parser(_FixedCentury())


def parse_date(spelling: str, order: str | None = None, date_format: str | None = None) -> datetime | None:
    """Returns the moment in UTC, or None for a blank or a placeholder. A time without a zone is taken as UTC.

    `order`, one of DATE_ORDERS, says how to read 01/02/2024. Without it, such a date raises AmbiguousDate.
    `date_format`, in the codes of `strptime`, is instead the one form to accept. Text that is no date raises BadDate.
    """
    text = spelling.strip().removeprefix("'")  # a spreadsheet's mark for text
    if text.lower() in _PLACEHOLDERS:
        return None
    try:
        date = _parse_in_format(text, date_format) if date_format else _parse_any_format(text, order)
        return date.astimezone(UTC) if date.tzinfo else date.replace(tzinfo=UTC)
    except BadDate:
        raise
    except (ValueError, ArithmeticError):
        raise BadDate(f"{quoted(text)} is not a date") from None


def check_date_format(date_format: str) -> None:
    """Raises DataError unless the format gives a whole date, and gives the same one on every machine."""
    codes = set(re.findall("%(.)", date_format))
    if "Z" in codes:
        raise DataError("--date-format has %Z, which reads differently on each machine. Use %z, or the zone's name.")
    if "I" in codes and "p" not in codes:
        raise DataError("--date-format has %I, an hour from 1 to 12, without %p for AM or PM. Add that, or use %H.")
    sample = datetime(2015, 11, 24, 13, 35, 46, tzinfo=UTC)
    try:
        is_whole = _parse_in_format(sample.strftime(date_format), date_format).date() == sample.date()
    except (ValueError, re.error):  # a code that is repeated makes a bad regular expression
        is_whole = False
    if not is_whole:
        raise DataError(
            f"--date-format {date_format!r} does not give a year, a month and a day. Write it in the codes of "
            "strptime, as in '%d-%m-%Y %H.%M' for 24-02-2015 11.35."
        )


def infer_date_order(spellings: Iterable[str]) -> str | None:
    """Returns the order that the first date such as 31/01/2024 proves, or None if there is no such date.

    The search goes past the first dates only if one of them has its day and month as numbers. The caller must stop at
    any date that `contradicts` the order. Otherwise, whose row came first would decide how the others are read.
    """
    order_is_needed = False
    for count, spelling in enumerate(spellings):
        if order := order_proven_by(spelling):
            return order
        order_is_needed = order_is_needed or bool(_DAY_AND_MONTH.search(spelling[:_MAX_DATE_LENGTH]))
        if count >= _DATES_SAMPLED and not order_is_needed:
            break
    return None


def order_proven_by(spelling: str) -> str | None:
    """Returns which of DATE_ORDERS the date proves, as 31/01/2024 proves day-first, or None if it proves neither."""
    match = _DAY_AND_MONTH.search(spelling[:_MAX_DATE_LENGTH])
    if not match:
        return None
    first_must_be_day = int(match[1]) > 12
    second_must_be_day = int(match[3]) > 12
    if first_must_be_day == second_must_be_day:
        return None
    return DAY_FIRST if first_must_be_day else MONTH_FIRST


def contradicts(order: str, spelling: str) -> bool:
    """Returns whether the date, read by itself, has the other order: by its numbers, or by its dots."""
    match = _DAY_AND_MONTH.search(spelling[:_MAX_DATE_LENGTH])
    if not match or int(match[1]) == int(match[3]):
        return False
    own_order = order_proven_by(spelling) or _order_implied_by(match[2])
    return own_order not in (None, order)


def _order_implied_by(separator: str) -> str | None:
    """Returns day-first for a dot, since no country writes the month first with dots, and otherwise None."""
    return DAY_FIRST if separator == "." else None


def _parse_in_format(text: str, date_format: str) -> datetime:
    if len(text) > _MAX_DATE_LENGTH:
        raise ValueError(text)
    return datetime.strptime(text, date_format.strip())


def _parse_any_format(text: str, order: str | None) -> datetime:
    if len(text) > _MAX_DATE_LENGTH:
        raise ValueError(text)
    if number := _NUMBER.fullmatch(text):
        digits, decimals = number.groups()
        return _parse_number(digits, fraction=float(f"0.{decimals or 0}"))
    with contextlib.suppress(ValueError):
        return datetime.fromisoformat(text)
    return _parse_free_form(" ".join(text.split()), order)


def _parse_number(digits: str, fraction: float) -> datetime:
    """Parses a date that is written as one number, whose count of digits tells what kind it is."""
    if len(digits) == 5:  # a spreadsheet's count of days
        return _SPREADSHEET_EPOCH + timedelta(days=int(digits), seconds=round(fraction * 86_400))
    if len(digits) in (8, 14):  # YYYYMMDD, with or without hhmmss
        return datetime.fromisoformat(f"{digits[:8]}T{digits[8:] or '00'}")
    if len(digits) in (9, 10, 12, 13, 15, 16, 18, 19):  # Unix time, from seconds down to nanoseconds
        ticks_per_second = 1000 ** ((len(digits) - 9) // 3)
        return _UNIX_EPOCH + timedelta(seconds=(int(digits) + fraction) / ticks_per_second)
    raise ValueError(digits)


@functools.lru_cache(maxsize=1 << 12)
def _parse_free_form(text: str, order: str | None) -> datetime:
    """Parses a date with dateutil, and refuses one that lacks its year, month or day."""
    day_first = _is_day_first(text, order)
    text = _ZONE_NAME_BEFORE_OFFSET.sub("", text)
    parse = functools.partial(_DATEUTIL_PARSER.parse, text, dayfirst=day_first, tzinfos=_time_zone)
    date = parse(default=datetime(2000, 1, 1))
    # dateutil takes a missing year, month or day from the default, so another default then gives another date.
    may_use_default = date.year == 2000 or date.month == 1 or date.day == 1
    if may_use_default and date != parse(default=datetime(2004, 3, 3)):
        raise ValueError(text)
    return date


def _is_day_first(text: str, order: str | None) -> bool:
    """Returns whether to read the day before the month. Refuses a date that contradicts `order` or is ambiguous."""
    match = _DAY_AND_MONTH.search(text)
    if not match:
        return False
    first, separator, second = match.groups()
    proven_order = order_proven_by(text)
    if order and proven_order and order != proven_order:
        raise ValueError(text)
    for known_order in (order, proven_order, _order_implied_by(separator)):
        if known_order:
            return known_order == DAY_FIRST
    if int(first) != int(second):
        raise AmbiguousDate(f"the date {quoted(text)} may have its day or its month first")
    return False


def _time_zone(name: str | None, offset_seconds: int | None) -> tz.tzoffset:
    """Returns the zone for an offset, or else for a name in _ZONE_HOURS. With neither given, it is UTC."""
    if offset_seconds is not None:
        return tz.tzoffset(None, offset_seconds)
    if not name:
        return tz.tzoffset(None, 0)
    if name not in _ZONE_HOURS:
        raise ValueError(name)
    return tz.tzoffset(None, _ZONE_HOURS[name] * 3600)
