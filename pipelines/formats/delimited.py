"""Reads the rows of CSV and TSV files, as spreadsheets and databases save them."""

import codecs
import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from upath import UPath

from pipelines.dataset import DataError
from pipelines.formats import text_cuts
from pipelines.formats.fields import Field, Row, matching_indices, missing_field_error, name_key
from pipelines.formats.inputs import RecordRange, plain_name, read_lines
from pipelines.records.record import MAX_RECORD_SIZE, Dropped, malformed, too_large_error, truncated_error

_MAX_LINES_TO_FIND_HEADER = 50  # not counting blank ones
_MAX_NAME_LENGTH = 200
_LINE_END = re.compile(r"\r\n?|\n")
_QUOTED_CELL = re.compile(r'(?:^|\t) *"(?:[^"\t]|"")*+"(?:[\t\r\n]|$)')
# A release discloses this, since the privacy guarantee assumes that no user affects another's data.
QUOTES_NOT_COVERED = (
    "Quotes in a TSV file were kept as text because of some of its rows, so one user's row "
    "may have changed how other users' rows were read."
)


class _HeaderRow(NamedTuple):
    line: int
    delimiter: str
    names: list[str]


def cut_delimited(file: UPath, fields: Sequence[Field], encoding: str) -> list[RecordRange]:
    """Returns ranges of whole rows for workers to share, or an empty list if the file is to be read whole.

    A line may lie inside a quoted field, so rows can be found only by following the quotes from the top.
    """
    if not text_cuts.can_cut(file, encoding):
        return []
    header = _find_header(file, fields, encoding)
    if header is None:
        return []
    if header.delimiter == "\t" and not _quotes_are_syntax(file, header, encoding):
        line_ranges = text_cuts.cut_between_records(file, text_cuts.whole_lines_length)
        return [line_range._replace(quoting=False) for line_range in line_ranges]
    is_utf8 = codecs.lookup(encoding).name.startswith("utf-8")
    rows_pattern = _whole_rows_pattern(header.delimiter.encode(), skip_bom=is_utf8)
    lines_through_header = rb"(?:[^\r\n]*+%b){%d}" % (text_cuts.LINE_END, header.line)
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
    *,
    bare_tabs: bool = False,
) -> Iterator[Row | Dropped]:
    """Yields a Row for each row in the file or the range, and a Dropped for each malformed one.

    Blank rows and repeats of the header are skipped. `bare_tabs` says that if tabs divide the fields, quotes are
    known to be text.
    """
    header = _find_header(file, fields, encoding)
    if header is None:
        return
    columns_by_field = [matching_indices(field, header.names) for field in fields]
    width = max(number for number, name in enumerate(header.names, 1) if name.strip())  # up to the last named column
    header_keys = [name_key(name) for name in header.names[:width]]
    if record_range:
        quoting = record_range.quoting
    elif header.delimiter == "\t":
        quoting = not bare_tabs and _quotes_are_syntax(file, header, encoding)
    else:
        quoting = True
    for row in _parse_rows(file, header, encoding, quoting, record_range):
        if isinstance(row, Dropped):
            yield row
            continue
        line, cells, ends_in_newline = row
        if not any(map(str.strip, cells)):
            continue
        is_short = len(cells) < width
        if is_short and not ends_in_newline:
            raise truncated_error(file, line, f"its last row has {len(cells)} of {width} fields")
        # In a row of another width the cells have shifted, and its user column may hold anything.
        if is_short or any(map(str.strip, cells[len(header.names) :])):
            yield malformed(line, f"{len(cells)} fields where the header has {width}")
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


def _find_header(file: UPath, fields: Sequence[Field], encoding: str) -> _HeaderRow | None:
    """Returns the first line that, under some delimiter, names every required field, or None if the file is blank."""
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_RECORD_SIZE))
    required_fields = [field for field in fields if not field.optional]
    delimiters = "\t,;|" if plain_name(file).endswith(".tsv") else ",;\t|"
    filled_lines = ((number, line) for number, line in enumerate(read_lines(file, encoding), 1) if line.strip())
    top_lines = list(itertools.islice(filled_lines, _MAX_LINES_TO_FIND_HEADER))
    candidates = []
    for line_number, line in top_lines:
        for delimiter in delimiters:
            names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            candidate = _HeaderRow(line_number, delimiter, names)
            if all(matching_indices(field, names) for field in required_fields):
                return candidate
            candidates.append(candidate)
    if not candidates:
        return None
    likeliest = _likeliest_header(candidates, required_fields)
    absent_field = next(field for field in required_fields if not matching_indices(field, likeliest.names))
    raise missing_field_error(file, absent_field, [name.strip() for name in likeliest.names if name.strip()])


def _likeliest_header(candidates: list[_HeaderRow], fields: Sequence[Field]) -> _HeaderRow:
    """Returns the first candidate that names the most fields, preferring one with several columns."""

    def score(candidate: _HeaderRow) -> tuple[int, bool]:
        fields_found = sum(bool(matching_indices(field, candidate.names)) for field in fields)
        named_columns = sum(bool(name.strip()) for name in candidate.names)
        return fields_found, named_columns > 1

    return max(candidates, key=score)


def _read_body(
    file: UPath, header: _HeaderRow, encoding: str, record_range: RecordRange | None = None
) -> Iterable[str]:
    """Returns the lines of the file or the range that lie below the header."""
    lines_to_skip = _lines_above_first_row(header, record_range) - _lines_above_range(record_range)
    return itertools.islice(read_lines(file, encoding, record_range), lines_to_skip, None)


def _lines_above_range(record_range: RecordRange | None) -> int:
    return record_range.line - 1 if record_range else 0


def _lines_above_first_row(header: _HeaderRow, record_range: RecordRange | None) -> int:
    return max(header.line, _lines_above_range(record_range))


def _parse_rows(
    file: UPath, header: _HeaderRow, encoding: str, quoting: bool, record_range: RecordRange | None
) -> Iterator[tuple[int, list[str], bool] | Dropped]:
    """Yields each row as (its first line's number, its cells, whether a newline ends it), or as a Dropped."""
    lines_above = _lines_above_first_row(header, record_range)
    tabs_per_row = len(header.names) - 1 if header.delimiter == "\t" else 0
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
        if tabs_per_row and row_has_several_lines() and _swallows_a_row(cells, tabs_per_row):
            raise _ambiguous_quote_error(file, row_start)
        yield row_start, cells, last_line.endswith("\n")


def _swallows_a_row(cells: list[str], tabs_per_row: int) -> bool:
    """Returns whether a later line of a TSV row could be a whole row by itself. Text indented with tabs could not."""
    first_line, *later_lines = _LINE_END.split("\t".join(cells))
    if first_line.count("\t") < tabs_per_row:
        later_lines = later_lines[:-1]  # the last line holds the cells that the first one lacks
    return any(line.count("\t") == tabs_per_row and "\t" in line.lstrip("\t") for line in later_lines)


def _ambiguous_quote_error(file: UPath, line: int) -> DataError:
    return DataError(
        f"{file}, line {line}: the quote here either starts a field of several lines or is part of "
        "the text, and both readings fit. Export the data as CSV or JSON lines."
    )


def quoting_overruled(file: UPath, fields: Sequence[Field], encoding: str, ranges: Sequence[RecordRange]) -> bool:
    """Returns whether a TSV cell that looks quoted keeps its quotes because of other rows of the file.

    If so, the dataset must disclose QUOTES_NOT_COVERED. `ranges` is what `cut_delimited` returned for the file.
    """
    if ranges and ranges[0].quoting:
        return False
    header = _find_header(file, fields, encoding)
    if header is None or header.delimiter != "\t":
        return False
    looks_quoted = any('"' in line and _QUOTED_CELL.search(line) for line in _read_body(file, header, encoding))
    if not looks_quoted:
        return False
    if ranges:  # cutting the file has already found that its quotes are text
        return True
    return not _quotes_are_syntax(file, header, encoding)


def _quotes_are_syntax(file: UPath, header: _HeaderRow, encoding: str) -> bool:
    """Returns whether quotes enclose the fields of a TSV file, as spreadsheets write it, or are part of the text.

    They are text, as most other programs write them, if every line is a whole row and they do not parse as quoting.
    If every line is a whole row and yet a quoted field joins lines, both readings fit, and this raises DataError.
    """
    tabs_per_row = len(header.names) - 1
    if not tabs_per_row:
        return True
    if any(line.count("\t") != tabs_per_row for line in _read_body(file, header, encoding) if line.strip()):
        return True
    reader = csv.reader(_read_body(file, header, encoding), delimiter="\t", skipinitialspace=True, strict=True)
    first_joined_line = None
    try:
        for line, cells in enumerate(reader, header.line + 1):
            if first_joined_line is None and any("\n" in cell for cell in cells):
                first_joined_line = line
    except csv.Error:
        return False
    if first_joined_line is not None:
        raise _ambiguous_quote_error(file, first_joined_line)
    return True
