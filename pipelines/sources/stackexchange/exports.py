"""Posts and comments in CSV exports of Stack Exchange's Data Explorer and of BigQuery's Stack Overflow tables."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from upath import UPath

from pipelines.dataset import DataError
from pipelines.formats.cells import BadFile, BadRow, CellReader
from pipelines.formats.delimited import QUOTES_NOT_COVERED, cut_delimited, quoting_overruled, read_delimited
from pipelines.formats.fields import Field, MissingField, Row
from pipelines.formats.inputs import RecordRange
from pipelines.records.dates import ORDER_NOT_COVERED, depends_on_order, order_proven_by
from pipelines.records.record import Dropped, malformed
from pipelines.sources.stackexchange.posts import Post

# Data Explorer's names. BigQuery's, such as owner_user_id, match them.
_DATE = Field("CreationDate", "", optional=True)
_POST_OWNER = Field("OwnerUserId", "")
_POST_BODY = Field("Body", "")
_POST_TITLE = Field("Title", "", optional=True)
_POST_TYPE = Field("PostTypeId", "", optional=True)
_POST_PARENT = Field("ParentId", "", optional=True)
_COMMENT_OWNER = Field("UserId", "")
_COMMENT_TEXT = Field("Text", "")
# The date comes first in both layouts, so that a row's `values[0]` is its date.
_POST_FIELDS = (_DATE, _POST_OWNER, _POST_BODY, _POST_TITLE, _POST_TYPE, _POST_PARENT)
_COMMENT_FIELDS = (_DATE, _COMMENT_OWNER, _COMMENT_TEXT)
_QUESTION_TYPE_ID = "1"


class ExportSpan(NamedTuple):
    """A range of an export's rows, or all of them if `span` is None, with what is needed to read them."""

    file: UPath
    span: RecordRange | None
    fields: tuple[Field, ...]  # those of posts, or those of comments
    cells: CellReader
    not_covered: tuple[str, ...]  # what a release must disclose because one row decided how others are read


def cut_export(file: UPath, encoding: str, date_order: str | None) -> list[ExportSpan]:
    """Returns the file as ranges of rows that workers can read apart. Without a `date_order`, the file's dates tell."""
    fields = find_layout(file, encoding)
    inferred_order = None if date_order else _infer_date_order(file, fields, encoding)
    cells = CellReader(encoding, date_order or inferred_order)
    spans = cut_delimited(file, fields, encoding)
    not_covered: tuple[str, ...] = ()
    if quoting_overruled(file, fields, encoding, spans):
        not_covered += (QUOTES_NOT_COVERED,)
    if inferred_order and any(depends_on_order(inferred_order, date) for date in _read_dates(file, fields, encoding)):
        not_covered += (ORDER_NOT_COVERED,)
    if not spans:
        return [ExportSpan(file, None, fields, cells, not_covered)]
    return [ExportSpan(file, span, fields, cells, not_covered) for span in spans]


def find_layout(file: UPath, encoding: str) -> tuple[Field, ...]:
    """Returns the fields of posts if the file has their columns, or else those of comments."""
    for fields in (_POST_FIELDS, _COMMENT_FIELDS):
        with contextlib.suppress(MissingField):
            next(read_delimited(file, fields, encoding), None)
            return fields
    raise DataError(
        f"{file} has neither the columns of posts (OwnerUserId and Body) nor those of comments (UserId and Text). "
        "Export them under those names, or use the source table."
    )


def read_export(export: ExportSpan) -> Iterator[Post | Dropped]:
    """Yields the post or comment in each row, or why the row is dropped."""
    for row in read_delimited(export.file, export.fields, export.cells.encoding, export.span):
        try:
            yield row if isinstance(row, Dropped) else _to_post(export, row)
        except BadRow as error:
            yield malformed(row.line, str(error))
        except BadFile as error:
            raise DataError(f"{export.file}, line {row.line}: {error}") from None


def _to_post(export: ExportSpan, row: Row) -> Post:
    cells = export.cells
    values = dict(zip(export.fields, row.values, strict=True))
    date = cells.date(_DATE, values[_DATE])
    if _COMMENT_TEXT in values:
        owner = cells.id(_COMMENT_OWNER, values[_COMMENT_OWNER])
        return Post(row.line, owner or "", date, text=cells.text(_COMMENT_TEXT, values[_COMMENT_TEXT]), html="")
    # A query may join an answer to its question's title. The asker wrote that, so only a question keeps its title.
    post_type = cells.id(_POST_TYPE, values[_POST_TYPE])
    is_question = post_type in (None, _QUESTION_TYPE_ID) and not cells.id(_POST_PARENT, values[_POST_PARENT])
    title = cells.text(_POST_TITLE, values[_POST_TITLE]) if is_question else ""
    owner = cells.id(_POST_OWNER, values[_POST_OWNER])
    return Post(row.line, owner or "", date, text=title, html=cells.text(_POST_BODY, values[_POST_BODY]))


def _read_dates(file: UPath, fields: tuple[Field, ...], encoding: str) -> Iterator[str]:
    """Yields every date cell of the file, as it is written."""
    for row in read_delimited(file, fields, encoding):
        if isinstance(row, Row):
            yield from map(str, row.values[0])


def _infer_date_order(file: UPath, fields: tuple[Field, ...], encoding: str) -> str | None:
    """Returns whether the day or the month comes first, as the first date such as 31/01/2024 shows, or None.

    An export has the year first, but a spreadsheet saves it again in the order of its owner's locale.
    """
    for row in read_delimited(file, fields, encoding):
        if isinstance(row, Row):
            dates = [str(value).strip() for value in row.values[0]]
            if not dates or dates[0][:4].isdecimal():
                return None  # no dates, or the year first as exported
            if order := order_proven_by(dates[0]):
                return order
    return None
