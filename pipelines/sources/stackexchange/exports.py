"""Posts and comments in CSV exports of Stack Exchange's Data Explorer and of BigQuery's Stack Overflow tables."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from upath import UPath

from pipelines.dataset import DataError
from pipelines.formats.cells import BadFile, BadRow, Cells
from pipelines.formats.delimited import QUOTES_NOT_COVERED, cut_delimited, quoting_overruled, read_delimited
from pipelines.formats.fields import Field, MissingField, Row
from pipelines.formats.inputs import RecordRange
from pipelines.records.dates import ORDER_NOT_COVERED, depends_on, order_shown
from pipelines.records.record import Dropped, malformed
from pipelines.sources.stackexchange.posts import Post

# Data Explorer's names. BigQuery's, such as owner_user_id, match them.
_DATE = Field("CreationDate", "", optional=True)
_OWNER, _BODY = Field("OwnerUserId", ""), Field("Body", "")
_TITLE, _TYPE, _PARENT = (Field(name, "", optional=True) for name in ("Title", "PostTypeId", "ParentId"))
_COMMENTER, _TEXT = Field("UserId", ""), Field("Text", "")
_LAYOUTS = ((_DATE, _OWNER, _BODY, _TITLE, _TYPE, _PARENT), (_DATE, _COMMENTER, _TEXT))
_QUESTION = "1"


class Export(NamedTuple):
    """Some rows of one file."""

    file: UPath
    span: RecordRange | None
    fields: tuple[Field, ...]
    cells: Cells
    not_covered: tuple[str, ...]


def cut_export(file: UPath, encoding: str, date_order: str | None) -> list[Export]:
    fields = find_layout(file, encoding)
    cells = Cells(encoding, date_order or _date_order(file, fields, encoding))
    spans = cut_delimited(file, fields, encoding)
    inferred: tuple[str, ...] = (QUOTES_NOT_COVERED,) if quoting_overruled(file, fields, encoding, spans) else ()
    if cells.date_order and not date_order:
        rows = (row for row in read_delimited(file, fields, encoding) if isinstance(row, Row))
        if any(depends_on(cells.date_order, str(value)) for row in rows for value in row.values[0]):
            inferred += (ORDER_NOT_COVERED,)
    cut: list[RecordRange | None] = [*spans]
    return [Export(file, span, fields, cells, inferred) for span in cut or [None]]


def find_layout(file: UPath, encoding: str) -> tuple[Field, ...]:
    for fields in _LAYOUTS:
        with contextlib.suppress(MissingField):
            next(read_delimited(file, fields, encoding), None)
            return fields
    raise DataError(
        f"{file} has neither the columns of posts (OwnerUserId and Body) nor those of comments (UserId and Text). "
        "Export them under those names, or use the source table."
    )


def read_export(export: Export) -> Iterator[Post | Dropped]:
    for row in read_delimited(export.file, export.fields, export.cells.encoding, export.span):
        try:
            yield row if isinstance(row, Dropped) else _post(export, row)
        except BadRow as error:
            yield malformed(row.line, str(error))
        except BadFile as error:
            raise DataError(f"{export.file}, line {row.line}: {error}") from None


def _post(export: Export, row: Row) -> Post:
    cells, values = export.cells, dict(zip(export.fields, row.values, strict=True))
    date = cells.date(_DATE, values[_DATE])
    if _TEXT in values:
        owner = cells.id(_COMMENTER, values[_COMMENTER]) or ""
        return Post(row.line, owner, date, cells.text(_TEXT, values[_TEXT]), "")
    # A query may join an answer to its question's title, which the asker wrote.
    is_question = cells.id(_TYPE, values[_TYPE]) in (None, _QUESTION) and not cells.id(_PARENT, values[_PARENT])
    title = cells.text(_TITLE, values[_TITLE]) if is_question else ""
    return Post(row.line, cells.id(_OWNER, values[_OWNER]) or "", date, title, cells.text(_BODY, values[_BODY]))


def _date_order(file: UPath, fields: tuple[Field, ...], encoding: str) -> str | None:
    """A spreadsheet saves dates in its owner's order, and the first such as 31/01/2024 shows which that is."""
    for row in read_delimited(file, fields, encoding):
        if isinstance(row, Row):
            dates = [str(value).strip() for value in row.values[0]]
            if not dates or dates[0][:4].isdecimal():
                return None  # no dates, or the year first as exported
            if order := order_shown(dates[0]):
                return order
    return None
