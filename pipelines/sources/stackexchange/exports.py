"""Posts and comments in CSV exports of Stack Exchange's Data Explorer and of BigQuery's Stack Overflow tables."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from upath import UPath

from pipelines.dataset import DataError
from pipelines.formats.cells import BadFile, BadRow, CellReader, CellValues
from pipelines.formats.delimited.header_row import find_any_header
from pipelines.formats.delimited.rows import cut_delimited, read_delimited
from pipelines.formats.fields import Field, Row, matching_indices
from pipelines.formats.inputs import RecordRange, read_lines
from pipelines.records.dates import infer_date_order
from pipelines.records.record import Dropped, malformed
from pipelines.sources.stackexchange.posts import Post

# Data Explorer's names. BigQuery's, such as owner_user_id, match them.
_DATE = Field("CreationDate", "", optional=True, is_simple=True)
_POST_OWNER = Field("OwnerUserId", "", is_id=True)
_POST_BODY = Field("Body", "")
_POST_TITLE = Field("Title", "", optional=True)
_POST_TYPE = Field("PostTypeId", "", optional=True, is_simple=True)
_POST_PARENT = Field("ParentId", "", optional=True, is_simple=True)
_COMMENT_OWNER = Field("UserId", "", is_id=True)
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
    tsv_quotes: str | None


def cut_export(file: UPath, cells: CellReader, tsv_quotes: str | None) -> list[ExportSpan]:
    """Returns the file as ranges of rows that workers can read apart.

    An export has the year first, but a spreadsheet saves it again in the order of its owner's locale. Without
    --date-order, the file's own dates tell that order.
    """
    whole = ExportSpan(file, None, find_layout(file, cells.encoding, tsv_quotes), cells, tsv_quotes)
    if not cells.date_order:
        inferred_order = infer_date_order(_read_dates(whole))
        whole = whole._replace(cells=dataclasses.replace(cells, inferred_date_order=inferred_order))
    spans = cut_delimited(file, whole.fields, cells.encoding, tsv_quotes)
    return [whole._replace(span=span) for span in spans] or [whole]


def find_layout(file: UPath, encoding: str, tsv_quotes: str | None) -> tuple[Field, ...]:
    """Returns the fields of posts or of comments, whichever the file names first. A later line is someone's text."""
    layouts = (_POST_FIELDS, _COMMENT_FIELDS)
    if header := find_any_header(file, layouts, encoding, tsv_quotes):
        return next(filter(header.names_all, layouts))
    if not any(line.strip() for line in read_lines(file, encoding)):
        return _POST_FIELDS  # an empty file has no rows in either layout
    raise DataError(
        f"{file} has neither the columns of posts (OwnerUserId and Body) nor those of comments (UserId and Text). "
        "Export them under those names, or use the source table."
    )


def repeated_optional_columns(file: UPath, encoding: str, tsv_quotes: str | None) -> list[str]:
    """Returns which of the date and the title have several columns in the file, as they may after a join."""
    header = find_any_header(file, (_POST_FIELDS, _COMMENT_FIELDS), encoding, tsv_quotes)
    if header is None:
        return []
    fields = [_DATE, _POST_TITLE] if header.names_all(_POST_FIELDS) else [_DATE]
    return [field.name for field in fields if len(matching_indices(field, header.names)) > 1]


def read_export(export: ExportSpan) -> Iterator[Post | Dropped]:
    """Yields the post or comment in each row, or why the row is dropped."""
    for row in _read_rows(export):
        try:
            yield row if isinstance(row, Dropped) else _to_post(export, row)
        except BadRow as error:
            yield malformed(row.line, str(error))
        except BadFile as error:
            raise DataError(f"{export.file}, line {row.line}: {error}") from None


def _to_post(export: ExportSpan, row: Row) -> Post:
    cells = export.cells
    values = dict(zip(export.fields, row.values, strict=True))
    dates = _unless_they_differ(values[_DATE])
    cells.check_inferred_order(dates)
    date = cells.date(_DATE, dates)
    if _COMMENT_TEXT in values:
        owner = cells.id(_COMMENT_OWNER, values[_COMMENT_OWNER])
        return Post(row.line, owner or "", date, text=cells.text(_COMMENT_TEXT, values[_COMMENT_TEXT]), html="")
    # A query may join an answer to its question's title. The asker wrote that, so only a question keeps its title.
    post_types = {cells.id(_POST_TYPE, [value]) for value in values[_POST_TYPE]}
    has_parent = any(cells.id(_POST_PARENT, [value]) for value in values[_POST_PARENT])
    is_question = post_types <= {None, _QUESTION_TYPE_ID} and not has_parent
    title = cells.text(_POST_TITLE, _unless_they_differ(values[_POST_TITLE])) if is_question else ""
    owner = cells.id(_POST_OWNER, values[_POST_OWNER])
    return Post(row.line, owner or "", date, text=title, html=cells.text(_POST_BODY, values[_POST_BODY]))


def _unless_they_differ(values: CellValues) -> CellValues:
    """Returns the cells of an optional field, or none if its columns disagree: nothing says which is the post's."""
    if len(values) > 1 and len({str(value).strip() for value in values} - {""}) > 1:
        return []
    return values


def _read_rows(export: ExportSpan) -> Iterator[Row | Dropped]:
    return read_delimited(export.file, export.fields, export.cells.encoding, export.span, export.tsv_quotes)


def _read_dates(export: ExportSpan) -> Iterator[str]:
    """Yields each date of the export that is not empty, as it is written."""
    for row in _read_rows(export):
        if isinstance(row, Row):
            if not row.values[0]:
                return  # there is no column of dates
            yield from map(str, filter(None, _unless_they_differ(row.values[0])))
