"""Finds the header of a CSV or TSV file, and with it the delimiter, so that no user's text can pass for it."""

import csv
import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from upath import UPath

from pipelines.dataset import DataError
from pipelines.formats.fields import Field, matching_indices, missing_field_error
from pipelines.formats.inputs import plain_name, read_lines
from pipelines.records.record import MAX_RECORD_SIZE

_MAX_LINES_TO_FIND_HEADER = 50  # not counting blank ones
_QUOTED_FIRST_NAME = re.compile(r'"[^"]*+(?:""[^"]*+)*+"(?:\t|$)')


class HeaderRow(NamedTuple):
    """A row near the top of a file, read as the names of its columns."""

    first_line: int
    last_line: int  # later than the first only if a name has a line break
    delimiter: str
    names: list[str]
    is_quoted: bool  # whether quotes enclose its first name, and a tab or the line's end follows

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


def find_header(file: UPath, fields: Sequence[Field], encoding: str) -> HeaderRow | None:
    """Returns the row that names every required field under some delimiter, or None if the file is blank."""
    header, candidates = _search(file, [fields], encoding)
    if header or not candidates:
        return header
    required_fields = [field for field in fields if not field.optional]
    likeliest = _likeliest_header(candidates, required_fields)
    absent_field = next(field for field in required_fields if not matching_indices(field, likeliest.names))
    raise missing_field_error(file, absent_field, [name.strip() for name in likeliest.names if name.strip()])


def find_any_header(file: UPath, layouts: Sequence[Sequence[Field]], encoding: str) -> HeaderRow | None:
    """Returns the row that names the required fields of one of the layouts or more, or None if no row does."""
    header, _ = _search(file, layouts, encoding)
    return header


def _search(file: UPath, layouts: Sequence[Sequence[Field]], encoding: str) -> tuple[HeaderRow | None, list[HeaderRow]]:
    """Returns the header, if there is one, and every row that was tried.

    Of the rows that fit a layout it takes the one that ends first, since the true header ends before any user's row.
    """
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_RECORD_SIZE))
    delimiters = "\t,;|" if plain_name(file).endswith(".tsv") else ",;\t|"
    filled_lines = ((number, line) for number, line in enumerate(read_lines(file, encoding), 1) if line.strip())
    top_lines = list(itertools.islice(filled_lines, _MAX_LINES_TO_FIND_HEADER))
    candidates: list[HeaderRow] = []
    matches: list[HeaderRow] = []
    for start, (line_number, line) in enumerate(top_lines):
        new_rows = [_row_from(top_lines[start:], delimiter) for delimiter in delimiters]
        # In an unquoted TSV, a name that begins with a quote must not hide the names after it.
        new_rows.append(HeaderRow(line_number, line_number, "\t", line.rstrip("\n").split("\t"), is_quoted=False))
        candidates += new_rows
        matches += [row for row in new_rows if any(map(row.names_all, layouts))]
        header = next((row for row in matches if row.last_line == line_number), None)
        if header:
            _check_header_ends(file, header, matches)
            return header, candidates
    return None, candidates


def _row_from(numbered_lines: list[tuple[int, str]], delimiter: str) -> HeaderRow:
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


def _check_header_ends(file: UPath, header: HeaderRow, matches: Sequence[HeaderRow]) -> None:
    """Refuses a header whose end is in doubt. `matches` are the rows that fit a layout and start before its end."""
    if header.ends_inside_quotes:
        raise DataError(
            f"{file}, line {header.first_line}: a quote in the header opens and never closes. Close or remove it."
        )
    # Reading on from the middle of a quoted name would pair each later quote with the wrong one.
    longer_row = next((row for row in matches if row.last_line > header.last_line), None)
    if longer_row:
        raise DataError(
            f"{file}: the header could end on line {header.last_line} or on line {longer_row.last_line}, because a "
            f"quote is still open at the end of line {longer_row.first_line}. Remove that quote or that line break."
        )


def _likeliest_header(candidates: list[HeaderRow], fields: Sequence[Field]) -> HeaderRow:
    """Returns the first candidate that names the most fields, preferring one with several columns."""

    def score(candidate: HeaderRow) -> tuple[int, bool]:
        fields_found = sum(bool(matching_indices(field, candidate.names)) for field in fields)
        named_columns = sum(bool(name.strip()) for name in candidate.names)
        return fields_found, named_columns > 1

    return max(candidates, key=score)
