"""Reads the cells of a table's row as text, ids and dates."""

import io
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal, InvalidOperation
from typing import TypeVar

from pipelines.dataset.errors import DataError, quoted
from pipelines.formats.fields import ENCODING_REMEDY, Field, is_unicode
from pipelines.records.dates import (
    DATE_ORDERS,
    AmbiguousDate,
    BadDate,
    check_date_format,
    contradicts,
    order_proven_by,
    parse_date,
)
from pipelines.records.identity import AmbiguousId, normalise_id
from pipelines.records.record import MAX_RECORD_SIZE, clean_text

MAX_ID_LENGTH = 2048
_WHOLE_AS_A_FLOAT = re.compile(r"-?\d+\.0+")

CellValues = Sequence[object]  # a row's values for one field: one from each column that has the field's name
T = TypeVar("T")


class BadRow(Exception):
    """The row is malformed, and is dropped. The message is kept in the manifest, so it quotes no cell."""


class BadFile(Exception):
    """The row casts doubt on the whole file, and stops the job. The message ends in a remedy."""


def agreed_value(field: Field, values: Sequence[T | None]) -> T | None:
    """Returns the one value that all columns with the field's name hold, ignoring empty ones.

    Raises BadFile if two of them differ.
    """
    if len(values) == 1:
        return values[0]
    filled = [value for value in values if value]
    if any(value != filled[0] for value in filled):
        raise BadFile(
            f"{len(values)} fields are named {field.name!r} and they differ. Rename all but the one that you mean."
        )
    return filled[0] if filled else None


@dataclass(frozen=True)
class CellReader:
    """Converts the cells of one file to text, labels, ids, dates and positions.

    Its methods raise BadRow for a cell that costs only its row, and BadFile for one that must stop the job.
    """

    encoding: str
    date_order: str | None  # one of DATE_ORDERS, as --date-order gives it
    inferred_date_order: str | None = None  # as a date in the file proves it; only for dates that read both ways
    date_format: str | None = None  # as --date-format gives it
    offers_date_format: bool = False  # whether the source has that option, so that a message may name it

    def __post_init__(self) -> None:
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding)
        except LookupError:
            raise DataError(f"There is no --encoding {self.encoding!r}. Try utf-8, utf-16 or cp1252.") from None
        if self.date_order not in (None, *DATE_ORDERS):
            raise DataError(f"There is no --date-order {self.date_order!r}. Choose {' or '.join(DATE_ORDERS)}.")
        if self.date_format is not None:
            check_date_format(self.date_format)
            if self.date_order:
                raise DataError("--date-format already says where the day and the month are. Leave out --date-order.")

    def string(self, field: Field, value: object) -> str:
        """Returns one cell as valid text, or "" for a null. The readers have already turned numbers into text."""
        if not isinstance(value, str):
            if value is None:
                return ""
            raise BadRow(f"{field.name!r} holds neither text nor a number")
        if len(value) > MAX_RECORD_SIZE:
            raise BadFile(f"a record is over the limit of {MAX_RECORD_SIZE >> 20} MiB. Cut it into several records.")
        if not value.isascii() and not is_unicode(value):
            raise BadRow(f"not valid {self.encoding} text; {ENCODING_REMEDY}")
        return value

    def text(self, field: Field, values: CellValues) -> str:
        """Returns the field's text without surrounding space, or "" if it has none."""
        if len(values) == 1:
            return self.string(field, values[0]).strip()
        return agreed_value(field, [self.string(field, value).strip() for value in values]) or ""

    def label(self, field: Field, values: CellValues) -> str:
        """Returns the field as a class label, in which `True` becomes `true` and `1.0` becomes `1`.

        Programs differ in how they write a boolean or a whole number, and a class must have one name.
        """
        spellings = [str(value) if isinstance(value, bool) else value for value in values]
        text = clean_text(self.text(field, spellings))
        if text.lower() in ("true", "false"):
            return text.lower()
        return text.partition(".")[0] if _WHOLE_AS_A_FLOAT.fullmatch(text) else text

    def id(self, field: Field, values: CellValues) -> str | None:
        """Returns the field as a normalised id, or None if it is blank or a placeholder such as `NULL`."""
        ids = []
        for value in values:
            spelling = self.string(field, value)
            if len(spelling) > MAX_ID_LENGTH:
                raise BadRow(f"the id in {field.name!r} is longer than {MAX_ID_LENGTH:,} characters")
            try:
                ids.append(normalise_id(spelling))
            except AmbiguousId as error:
                raise BadFile(f"{error}. Export the ids as text.") from None
        return agreed_value(field, ids)

    def date(self, field: Field, values: CellValues) -> datetime | None:
        """Returns the field as a moment in UTC, or None if it is blank or a placeholder."""
        return agreed_value(field, [self._parse_date(field, self.string(field, value)) for value in values])

    def _parse_date(self, field: Field, text: str) -> datetime | None:
        try:
            return self._parse_date_in_order(text)
        except AmbiguousDate as error:
            raise BadFile(f"{error}. Say which with --date-order day-first or --date-order month-first.") from None
        except BadDate:
            if self.date_order and order_proven_by(text) not in (None, self.date_order):
                raise BadFile(
                    f"the date {quoted(text)} is not {self.date_order}, as --date-order says. "
                    "Write all of the file's dates one way."
                ) from None
            if self.date_format:
                raise BadRow(f"{field.name!r} is not a date in the form of --date-format") from None
            remedy = " in a known form; give its form with --date-format" if self.offers_date_format else ""
            raise BadRow(f"{field.name!r} is not a date{remedy}") from None

    def _parse_date_in_order(self, text: str) -> datetime | None:
        try:
            return parse_date(text, self.date_order, self.date_format)
        except AmbiguousDate:
            return parse_date(text, self.inferred_date_order)

    def check_inferred_order(self, values: CellValues) -> None:
        """Raises BadFile if a date disagrees with the inferred order. Every row must pass, even one that is dropped."""
        if not self.inferred_date_order:
            return
        for text in map(str, values):
            if contradicts(self.inferred_date_order, text):
                raise BadFile(
                    f"the date {quoted(text)} is not {self.inferred_date_order}, as another row's date is. Write all "
                    "of the file's dates one way, or say which way they are written with --date-order."
                )

    def time(self, field: Field, values: CellValues) -> Decimal:
        """Returns the field as a moment in Unix seconds. It must not be blank."""
        if date := self._parse_date(field, self.text(field, values)):
            return Decimal(str(date.timestamp()))
        raise BadRow(f"{field.name!r} holds neither a number nor a time")

    def position(self, field: Field, values: CellValues) -> int | Decimal:
        """Returns a turn's position in its conversation: the field's number, or its time as Unix seconds."""
        text = self.text(field, values)
        if text.isdecimal() and len(text) < 20:
            return int(text)
        without_grouping = self.id(field, values) or ""  # 1,000 is a thousand
        with_decimal_point = text.replace(",", ".")  # 1,5 is one and a half
        for spelling in (text, without_grouping, with_decimal_point):
            try:
                number = Decimal(spelling)
            except InvalidOperation:
                continue
            if number.is_finite():
                return number
        return self.time(field, values)
