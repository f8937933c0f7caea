"""The one date parser. Its result never depends on the machine's time zone or on today's date."""

import contextlib
import functools
import re
from datetime import UTC, datetime, timedelta

from dateutil import parser, tz

from pipelines.dataset.errors import quoted

DAY_FIRST, MONTH_FIRST = DATE_ORDERS = ("day-first", "month-first")
ORDER_NOT_COVERED = (
    "The order of day and month was taken from other rows of a file, so one user's row "
    "may have changed other users' dates, and with them their splits or the order of their turns."
)

_LONGEST = 100
_NO_DATE = {"", "-", "null", "none", "nan", "nat", "na", "n/a", "#n/a", "\\n", "0", "0000-00-00", "0000-00-00 00:00:00"}
_NUMBER = re.compile(r"(\d+)(?:[.,](\d*))?", re.ASCII)
_DAY_AND_MONTH = re.compile(r"(?<![\d/.:-])(\d\d?)([/. -]) ?(\d\d?)\2 ?(?:\d{4}|\d\d)(?![\d:])", re.ASCII)
# To dateutil, GMT+2 is two hours behind Greenwich. To everyone who writes it in a table, it is ahead.
_BEFORE_OFFSET = re.compile(r"\b(?:GMT|UTC)(?= ?[+-]\d)", re.IGNORECASE)
_ZONE_HOURS = {"EST": -5, "EDT": -4, "CST": -6, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7}
_ZONE_HOURS |= {"UT": 0, "WET": 0, "WEST": 1, "BST": 1, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3, "JST": 9}
_UNIX_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_SPREADSHEET_EPOCH = datetime(1899, 12, 30, tzinfo=UTC)


class BadDate(ValueError):
    """The text names no date."""


class AmbiguousDate(BadDate):
    """The day and the month could be either way round."""


class _FixedCentury(parser.parserinfo):
    def convertyear(self, year: int, century_specified: bool = False) -> int:
        return year if century_specified or year >= 100 else year + (1900 if year >= 69 else 2000)


_parse = parser.parser(_FixedCentury()).parse


def parse_date(spelling: str, order: str | None = None) -> datetime | None:
    """The moment in UTC, or None for a blank or a placeholder. A time without a zone is taken as UTC.

    `order`, one of DATE_ORDERS, says how to read 01/02/2024.
    """
    text = spelling.strip().removeprefix("'")
    if text.lower() in _NO_DATE:
        return None
    try:
        date = _read(text, order)
        return date.astimezone(UTC) if date.tzinfo else date.replace(tzinfo=UTC)
    except BadDate:
        raise
    except (ValueError, ArithmeticError):
        raise BadDate(f"{quoted(text)} is not a date") from None


def needs_order(spelling: str) -> bool:
    """Whether the date gives its day and month as numbers before its year."""
    return bool(_DAY_AND_MONTH.search(spelling[:_LONGEST]))


def order_shown(spelling: str) -> str | None:
    """Which of DATE_ORDERS a date such as 31/01/2024 proves, if any."""
    match = _DAY_AND_MONTH.search(spelling[:_LONGEST])
    if not match or (int(match[1]) > 12) == (int(match[3]) > 12):
        return None
    return DAY_FIRST if int(match[1]) > 12 else MONTH_FIRST


def depends_on(order: str, spelling: str) -> bool:
    """Whether the date, read by itself, would be refused or be another than in this order."""
    match = _DAY_AND_MONTH.search(spelling[:_LONGEST])
    if not match or int(match[1]) == int(match[3]) or order_shown(spelling):
        return False
    return match[2] != "." or order != DAY_FIRST


def _read(text: str, order: str | None) -> datetime:
    if len(text) > _LONGEST:
        raise ValueError(text)
    if number := _NUMBER.fullmatch(text):
        return _from_number(number[1], float(f"0.{number[2] or 0}"))
    with contextlib.suppress(ValueError):
        return datetime.fromisoformat(text)
    return _from_words(" ".join(text.split()), order)


def _from_number(digits: str, fraction: float) -> datetime:
    if len(digits) == 5:
        return _SPREADSHEET_EPOCH + timedelta(days=int(digits), seconds=round(fraction * 86_400))
    if len(digits) in (8, 14):
        return datetime.fromisoformat(f"{digits[:8]}T{digits[8:] or '00'}")
    if len(digits) in (9, 10, 12, 13, 15, 16, 18, 19):  # Unix time, from seconds down to nanoseconds
        seconds = (int(digits) + fraction) / 1000 ** ((len(digits) - 9) // 3)
        return _UNIX_EPOCH + timedelta(seconds=seconds)
    raise ValueError(digits)


@functools.lru_cache(maxsize=1 << 12)
def _from_words(text: str, order: str | None) -> datetime:
    day_first = False
    if match := _DAY_AND_MONTH.search(text):
        shown = order_shown(text)
        if order and shown and order != shown:
            raise ValueError(text)
        # No country writes the month first with dots.
        order = order or shown or (DAY_FIRST if match[2] == "." else None)
        if not order and int(match[1]) != int(match[3]):
            raise AmbiguousDate(f"the date {quoted(text)} may have its day or its month first")
        day_first = order == DAY_FIRST
    text = _BEFORE_OFFSET.sub("", text)
    parse = functools.partial(_parse, text, dayfirst=day_first, tzinfos=_zone)
    date = parse(default=datetime(2000, 1, 1))
    # dateutil fills in a missing year, month or day, which shows when the filling changes.
    if (date.year == 2000 or 1 in (date.month, date.day)) and date != parse(default=datetime(2004, 3, 3)):
        raise ValueError(text)
    return date


def _zone(name: str | None, offset: int | None) -> tz.tzoffset:
    if offset is None and name and name not in _ZONE_HOURS:
        raise ValueError(name)
    return tz.tzoffset(None, _ZONE_HOURS.get(name or "", 0) * 3600 if offset is None else offset)
