"""Finds the header of a CSV or TSV file, and with it the delimiter, so that no user's text can pass for it."""

import csv
import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from upath import UPath

from pipelines.dataset import DataError
from pipelines.formats.delimited.tsv_quotes import LIKELIER_READING, QUOTES_ARE_TEXT, TSV_QUOTES_REMEDY
from pipelines.formats.fields import (
    Field,
    is_record_and_no_title,
    matching_indices,
    missing_field_error,
    row_above_header_error,
)
from pipelines.formats.inputs import plain_name, read_lines
from pipelines.records.record import MAX_RECORD_SIZE

_MAX_LINES_TO_FIND_HEADER = 50  # not counting blank ones
_QUOTED_FIRST_NAME = re.compile(r'"(?:[^"\t]|"")*+"(?:\t|$)')


class HeaderRow(NamedTuple):
    """A row near the top of a file, read as the names of its columns."""

    first_line: int
    last_line: int  # later than the first only if a name has a line break
    delimiter: str
    names: list[str]
    is_quoted: bool  # whether quotes enclose all of its first line up to the first tab

    @property
    def width(self) -> int:
        """The number of columns up to the last that has a name."""
        return max(number for number, name in enumerate(self.names, 1) if name.strip())

    @property
    def is_wrapped(self) -> bool:
        """Whether the row has several lines."""
        return self.last_line > self.first_line

    @property
    def ends_inside_quotes(self) -> bool:
        """Whether the row is one line with a quote left open, so that the line's end is part of its last name."""
        return not self.is_wrapped and self.names[-1].endswith("\n")

    def names_all(self, fields: Sequence[Field]) -> bool:
        """Returns whether the row names each of the fields that is required."""
        return all(field.optional or matching_indices(field, self.names) for field in fields)


def find_header(
    file: UPath, fields: Sequence[Field], encoding: str, tsv_quotes: str | None, is_tsv: bool | None = None
) -> HeaderRow | None:
    """Returns the row that names every required field under some delimiter, or None if the file is blank.

    A header with one name shows no delimiter. That is then a tab if the file `is_tsv`, by default as its name says.
    """
    header, candidates = _search(file, [fields], encoding, tsv_quotes, is_tsv)
    if header:
        _refuse_records_above(file, header, candidates, fields)
    if header or not candidates:
        return header
    required_fields = [field for field in fields if not field.optional]
    likeliest = _likeliest_header(candidates, required_fields)
    absent_field = next(field for field in required_fields if not matching_indices(field, likeliest.names))
    raise missing_field_error(file, absent_field, [name.strip() for name in likeliest.names if name.strip()])


def find_any_header(
    file: UPath, layouts: Sequence[Sequence[Field]], encoding: str, tsv_quotes: str | None, is_tsv: bool | None = None
) -> HeaderRow | None:
    """Returns the row that names the required fields of one of the layouts or more, or None if no row does."""
    header, _ = _search(file, layouts, encoding, tsv_quotes, is_tsv)
    return header


def _search(
    file: UPath, layouts: Sequence[Sequence[Field]], encoding: str, tsv_quotes: str | None, is_tsv: bool | None
) -> tuple[HeaderRow | None, list[HeaderRow]]:
    """Returns the header, if there is one, and every row that was tried.

    Of the rows that fit a layout it takes the one that ends first, since the true header ends before any user's row.
    """
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_RECORD_SIZE))
    if is_tsv is None:
        is_tsv = plain_name(file).endswith(".tsv")
    delimiters = "\t,;|" if is_tsv else ",;\t|"
    filled_lines = ((number, line) for number, line in enumerate(read_lines(file, encoding), 1) if line.strip())
    top_lines = list(itertools.islice(filled_lines, _MAX_LINES_TO_FIND_HEADER))
    candidates: list[HeaderRow] = []
    matches: list[HeaderRow] = []
    for start, (line_number, _) in enumerate(top_lines):
        new_rows = [row for delimiter in delimiters for row in _readings(top_lines[start:], delimiter, tsv_quotes)]
        candidates += new_rows
        matches += [row for row in new_rows if any(map(row.names_all, layouts))]
        ending_here = [row for row in matches if row.last_line == line_number]
        # Names match whatever space is around them, so `\ttext` also fits as a single column.
        header = max(ending_here, key=lambda row: len(row.names) > 1, default=None)
        if header:
            _check_header_is_clear(file, header, matches, tsv_quotes)
            _check_header_starts_a_row(file, header, candidates)
            return header, candidates
    return None, candidates


def _readings(numbered_lines: list[tuple[int, str]], delimiter: str, tsv_quotes: str | None) -> list[HeaderRow]:
    """Returns the row that starts on the first line, under each reading of its quotes that may be the right one."""
    with_quoting = _row_with_quoting(numbered_lines, delimiter)
    if delimiter == "\t" and tsv_quotes == QUOTES_ARE_TEXT:
        return [_row_without_quoting(*numbered_lines[0])]
    if delimiter == "\t" and tsv_quotes is None and not with_quoting.is_quoted:
        return [with_quoting, _row_without_quoting(*numbered_lines[0])]
    return [with_quoting]


def _row_with_quoting(numbered_lines: list[tuple[int, str]], delimiter: str) -> HeaderRow:
    """Returns the row that starts on the first line. A name may go on over several, as a wrapped cell does.

    If its quote does not close properly within these lines, the row is the first line alone.
    """
    numbers, lines = zip(*numbered_lines, strict=True)
    names = next(csv.reader(lines[:1], delimiter=delimiter, skipinitialspace=True))
    row = HeaderRow(numbers[0], numbers[0], delimiter, names, is_quoted=bool(_QUOTED_FIRST_NAME.match(lines[0])))
    if not row.ends_inside_quotes:
        return row
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        names = next(reader)
    except csv.Error:
        return row
    return row._replace(last_line=numbers[reader.line_num - 1], names=names)


def _row_without_quoting(line_number: int, line: str) -> HeaderRow:
    """Returns the line as a row of an unquoted TSV, in which every tab divides two names."""
    names = [name.strip('"') for name in line.rstrip("\n").split("\t")]
    return HeaderRow(line_number, line_number, "\t", names, is_quoted=False)


def _check_header_is_clear(
    file: UPath, header: HeaderRow, matches: Sequence[HeaderRow], tsv_quotes: str | None
) -> None:
    """Refuses a header that can be read in two ways, since the wrong one would let a user's text pose as rows.

    `matches` are the rows that fit a layout and start before the header's end.
    """
    quotes_are_unsettled = header.delimiter == "\t" and tsv_quotes is None and not header.is_quoted
    is_public = tsv_quotes == LIKELIER_READING
    rivals = [] if is_public else [row for row in matches if len(row.names) > 1]
    place = f"{file}, line {header.last_line}"
    if header.ends_inside_quotes or any(row.last_line > header.last_line for row in matches):
        remedy = f" {TSV_QUOTES_REMEDY}" if quotes_are_unsettled else ""
        raise DataError(
            f"{place}: a quote in the header is still open at the end of this line. "
            f"Remove the quote, or the line break in that column's name.{remedy}"
        )
    if header.is_wrapped and quotes_are_unsettled:
        raise DataError(
            f"{place}: a quote from line {header.first_line} closes here. If a column's name has a line break, "
            "pass --tsv-quotes syntax. If it is a stray quote, remove it."
        )
    if any(row.delimiter != header.delimiter for row in rivals):
        raise DataError(f"{place}: the header reads with two delimiters. Remove any , ; | or tab from its names.")
    if any(row.first_line == header.first_line and len(row.names) != len(header.names) for row in rivals):
        raise DataError(f"{place}: quotes in the header enclose a tab. {TSV_QUOTES_REMEDY}")


def _check_header_starts_a_row(file: UPath, header: HeaderRow, candidates: Sequence[HeaderRow]) -> None:
    """Refuses a wrapped header whose opening quote may be the closing quote of a title."""
    rows = (row for row in candidates if row.delimiter == header.delimiter)
    if header.is_wrapped and any(row.first_line < header.first_line <= row.last_line for row in rows):
        raise DataError(
            f"{file}, line {header.first_line}: a quote here may close a title or open the header. Remove the title."
        )


def _refuse_records_above(
    file: UPath, header: HeaderRow, candidates: Sequence[HeaderRow], fields: Sequence[Field]
) -> None:
    """Refuses a row above the header that has the header's width, and would be a record if it stood below."""
    for row in candidates:
        is_filled = [bool(cell.strip()) for cell in row.names]
        is_above = row.delimiter == header.delimiter and row.last_line < header.first_line
        has_width = len(is_filled) >= header.width and not any(is_filled[len(header.names) :])
        if is_above and has_width and is_record_and_no_title(is_filled, fields, header.names):
            raise row_above_header_error(file, row.first_line)


def _likeliest_header(candidates: list[HeaderRow], fields: Sequence[Field]) -> HeaderRow:
    """Returns the first candidate that names the most fields, preferring one with several columns."""

    def score(candidate: HeaderRow) -> tuple[int, bool]:
        fields_found = sum(bool(matching_indices(field, candidate.names)) for field in fields)
        named_columns = sum(bool(name.strip()) for name in candidate.names)
        return fields_found, named_columns > 1

    return max(candidates, key=score)
