"""Reads the rows of CSV and TSV files, as spreadsheets and databases save them.

In an unquoted TSV whose id is not the first column, a row is malformed if a tab in its text may have moved the id. That
check misses a tab in a date, a label, a role, an order or a column that is not read. It also misses one in a row whose
user or conversation id is empty, and in a file whose rows leave out their empty last cells.
"""

import codecs
import csv
import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from upath import UPath

from pipelines.dataset import DataError
from pipelines.formats import text_cuts
from pipelines.formats.delimited.header_row import HeaderRow, find_header
from pipelines.formats.delimited.tsv_quotes import (
    LIKELIER_READING,
    QUOTES_ARE_SYNTAX,
    TSV_QUOTES,
    TSV_QUOTES_REMEDY,
    TsvBody,
    quotes_are_syntax,
)
from pipelines.formats.fields import Field, Row, matching_indices, name_key
from pipelines.formats.inputs import RecordRange, read_lines
from pipelines.records.record import MAX_RECORD_SIZE, Dropped, malformed, too_large_error, truncated_error

_MAX_NAME_LENGTH = 200
_MOVED_ID = (
    "a tab in its text may have moved its id; remove the extra tabs, "
    "or pass --tsv-quotes syntax if the file's writer puts quotes around fields"
)


class _IdHazards(NamedTuple):
    """The columns of the ids that a tab in a text could move, if the file's writer does not quote."""

    ids_after_text: list[int]
    ids_before_text: list[int]
    column_count: int  # of the header, unnamed columns included

    def quotes_hide_cells(self, cells: list[str]) -> bool:
        """Returns whether the row lacks cells, and would have them all if its quotes were taken as text."""
        return len(cells) < self.column_count <= len(cells) + sum(cell.count("\t") for cell in cells)

    def has_doubtful_quotes(self, cells: list[str]) -> bool:
        """Returns whether an id could be another cell of the row, if the row's quotes were taken as text.

        An id with texts on one side only is found by counting tabs from the other end of the row. That count is the
        same under both readings unless quotes on the way enclose a tab. With texts on both sides, neither end will do.
        """
        if self.ids_after_text and self.quotes_hide_cells(cells):
            return True  # in a row that lacks cells, counting from the end finds another column than the id's
        to_row_end = cells[min(self.ids_after_text) :] if self.ids_after_text else []
        from_row_start = cells[: max(self.ids_before_text) + 1] if self.ids_before_text else []
        return any("\t" in cell for cell in from_row_start + to_row_end)


# For a file whose quotes are in no doubt. No row has fewer than 0 cells, so none is taken to hide any.
_NO_ID_HAZARDS = _IdHazards([], [], column_count=0)


def cut_delimited(
    file: UPath, fields: Sequence[Field], encoding: str, tsv_quotes: str | None = None, is_tsv: bool | None = None
) -> list[RecordRange]:
    """Returns ranges of whole rows for workers to share, or an empty list if the file is to be read whole.

    A line may lie inside a quoted field, so rows can be found only by following the quotes from the top.
    """
    if not text_cuts.can_cut(file, encoding):
        return []
    header = find_header(file, fields, encoding, tsv_quotes, is_tsv)
    if header is None:
        return []
    if not _uses_quoting(file, header, fields, encoding, tsv_quotes):
        line_ranges = text_cuts.cut_between_records(file, text_cuts.whole_lines_length)
        return [line_range._replace(quoting=False) for line_range in line_ranges]
    is_utf8 = codecs.lookup(encoding).name.startswith("utf-8")
    rows_pattern = _whole_rows_pattern(header.delimiter.encode(), skip_bom=is_utf8)
    lines_through_header = rb"(?:[^\r\n]*+%b){%d}" % (text_cuts.LINE_END, header.last_line)
    header_and_rows = re.compile(lines_through_header + rows_pattern)
    rows_only = re.compile(rows_pattern)

    def whole_rows_length(data: bytes, first_line: int) -> int:
        pattern = header_and_rows if first_line == 1 else rows_only
        match = pattern.match(data)
        return match.end() if match else 0

    return list(text_cuts.cut_between_records(file, whole_rows_length))


def _whole_rows_pattern(delimiter: bytes, skip_bom: bool) -> bytes:
    """Returns a regular expression that matches a run of whole rows.

    It must end rows where `_parse_rows` does, which gives up on the rest of a line if text follows a closing quote.
    """
    separator = re.escape(delimiter)
    quoted_cell = rb'"[^"]*+(?:""[^"]*+)*+"'
    bare_cell = rb'(?!")[^%b\r\n]*+' % separator
    cell = rb" *+(?:%b|%b)" % (quoted_cell, bare_cell)
    cells = rb"%b(?:%b%b)*+" % (cell, separator, cell)
    text_after_quote = rb"(?!%b)[^\r\n]*+" % separator
    bom = b"(?:%b)?+" % codecs.BOM_UTF8 if skip_bom else b""
    return rb"(?:%b%b%b%b)*+" % (bom, cells, text_after_quote, text_cuts.LINE_END)


def read_delimited(
    file: UPath,
    fields: Sequence[Field],
    encoding: str,
    record_range: RecordRange | None = None,
    tsv_quotes: str | None = None,
    is_tsv: bool | None = None,
) -> Iterator[Row | Dropped]:
    """Yields a Row for each row in the file or the range, and a Dropped for each malformed one.

    Blank rows and repeats of the header are skipped. `tsv_quotes` says how to read quotes if tabs divide the fields.
    Without it, the file must make that clear.
    """
    header = find_header(file, fields, encoding, tsv_quotes, is_tsv)
    if header is None:
        return
    columns_by_field = [matching_indices(field, header.names) for field in fields]
    width = header.width
    header_keys = [name_key(name) for name in header.names[:width]]
    quoting = record_range.quoting if record_range else _uses_quoting(file, header, fields, encoding, tsv_quotes)
    hazards = _id_hazards(header, fields, columns_by_field, tsv_quotes)
    for row in _parse_rows(file, header, encoding, quoting, record_range):
        if isinstance(row, Dropped):
            yield row
            continue
        line, cells, ends_in_newline = row
        if not any(map(str.strip, cells)):
            continue
        is_short, surplus = len(cells) < width, len(cells) - len(header.names)
        if is_short and not ends_in_newline and not hazards.quotes_hide_cells(cells):
            raise truncated_error(file, line, f"its last row has {len(cells)} of {width} fields")
        # In a row of another width the cells have shifted, and its user column may hold anything.
        if is_short or any(map(str.strip, cells[len(header.names) :])):
            yield malformed(line, f"{len(cells)} fields where the header has {width}")
        elif surplus > 0 and any(any(cells[column + 1 : column + 1 + surplus]) for column in hazards.ids_after_text):
            yield malformed(line, _MOVED_ID)
        elif hazards.has_doubtful_quotes(cells):
            raise DataError(
                f"{file}, line {line}: a quoted field holds a tab. If the quotes are text, that tab may have "
                f"moved the id. {TSV_QUOTES_REMEDY}"
            )
        elif not _repeats_header(file, line, cells[:width], header_keys):
            yield Row(line, [[cells[column] for column in columns] for columns in columns_by_field])


def _repeats_header(file: UPath, line: int, cells: list[str], header_keys: list[str]) -> bool:
    """Returns whether the row is the header again, as in files joined end to end. Refuses one in another order."""
    if len(cells[0]) > _MAX_NAME_LENGTH or name_key(cells[0]) not in header_keys:
        return False
    keys = [name_key(cell[:_MAX_NAME_LENGTH]) for cell in cells]
    if keys != header_keys and sorted(keys) == sorted(header_keys):
        raise DataError(
            f"{file}, line {line}: a second header puts the columns in another order. "
            "Give the two parts as separate files."
        )
    return keys == header_keys


def _read_body(file: UPath, header: HeaderRow, encoding: str, record_range: RecordRange | None = None) -> Iterable[str]:
    """Returns the lines of the file or the range that lie below the header."""
    lines_to_skip = _lines_above_first_row(header, record_range) - _lines_above_range(record_range)
    return itertools.islice(read_lines(file, encoding, record_range), lines_to_skip, None)


def _lines_above_range(record_range: RecordRange | None) -> int:
    return record_range.line - 1 if record_range else 0


def _lines_above_first_row(header: HeaderRow, record_range: RecordRange | None) -> int:
    return max(header.last_line, _lines_above_range(record_range))


def _parse_rows(
    file: UPath, header: HeaderRow, encoding: str, quoting: bool, record_range: RecordRange | None
) -> Iterator[tuple[int, list[str], bool] | Dropped]:
    """Yields each row as (its first line's number, its cells, whether a newline ends it), or as a Dropped."""
    lines_above = _lines_above_first_row(header, record_range)
    row_start = lines_above + 1
    row_chars = 0
    last_line = ""
    input_ended = False

    def tracked_lines() -> Iterator[str]:
        """Feeds the CSV reader, which tells neither a row's size, nor how it ended, nor whether input is left."""
        nonlocal row_chars, last_line, input_ended
        for last_line in _read_body(file, header, encoding, record_range):
            row_chars += len(last_line)
            if row_chars > MAX_RECORD_SIZE:
                raise too_large_error(file, row_start)
            yield last_line
        input_ended = True

    reader = csv.reader(
        tracked_lines(),
        delimiter=header.delimiter,
        quoting=csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )

    def row_has_several_lines() -> bool:
        return lines_above + reader.line_num > row_start

    while True:
        row_start = lines_above + reader.line_num + 1
        row_chars = 0
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            if input_ended:
                raise truncated_error(file, row_start, "a quote opens here and never closes") from None
            if row_has_several_lines():
                # The lines swallowed may be other users' rows, and the next line may be mid-field.
                raise DataError(
                    f"{file}, line {row_start}: a quote opens here and is not closed properly, so the rows "
                    'after it cannot be told apart. Close it, and write a quote inside a field as "".'
                ) from None
            yield malformed(row_start, 'text follows a closing quote; write a quote inside a field as ""')
            continue
        yield row_start, cells, last_line.endswith("\n")


def _uses_quoting(
    file: UPath, header: HeaderRow, fields: Sequence[Field], encoding: str, tsv_quotes: str | None
) -> bool:
    """Returns whether quotes enclose the file's fields, as they always do unless tabs divide them."""
    if header.delimiter != "\t":
        return True
    if tsv_quotes in TSV_QUOTES:
        return tsv_quotes == QUOTES_ARE_SYNTAX
    may_guess = tsv_quotes == LIKELIER_READING
    if header.is_quoted or header.is_wrapped or (may_guess and len(header.names) == 1):
        return True
    body = TsvBody(
        file,
        functools.partial(_read_body, file, header, encoding),
        first_line=header.last_line + 1,
        header_tabs=len(header.names) - 1,
        fewest_tabs=header.width - 1,
        one_cell_makes_a_row=not may_guess and not any(field.is_id for field in fields),
    )
    return quotes_are_syntax(body, may_guess)


def _id_hazards(
    header: HeaderRow, fields: Sequence[Field], columns_by_field: list[list[int]], tsv_quotes: str | None
) -> _IdHazards:
    """Returns where a tab could move a TSV file's ids: nowhere if its writer quotes tabs, or if the data is public."""
    quotes_tabs = tsv_quotes == QUOTES_ARE_SYNTAX or (header.is_quoted and tsv_quotes is None)
    if header.delimiter != "\t" or quotes_tabs or tsv_quotes == LIKELIER_READING:
        return _NO_ID_HAZARDS
    columns = [(column, field) for field, found in zip(fields, columns_by_field, strict=True) for column in found]
    ids = [column for column, field in columns if field.is_id]
    texts = [column for column, field in columns if not (field.is_id or field.is_simple)]
    return _IdHazards(
        ids_after_text=[column for column in ids if any(text < column for text in texts)],
        ids_before_text=[column for column in ids if any(text > column for text in texts)],
        column_count=len(header.names),
    )
