"""Rows of CSV and TSV files, as spreadsheets and databases save them."""

import codecs
import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from upath import UPath

from pipelines.dataset import DataError
from pipelines.formats import text_cuts
from pipelines.formats.fields import Field, Row, matching, missing_field, name_key
from pipelines.formats.inputs import RecordRange, plain_name, read_lines
from pipelines.records.record import MAX_RECORD_SIZE, Dropped, malformed, too_large, truncated

_HEADER_WITHIN_LINES = 50
_LONGEST_NAME = 200
_LINE_END = re.compile(r"\r\n?|\n")
_QUOTED_CELL = re.compile(r'(?:^|\t) *"(?:[^"\t]|"")*+"(?:[\t\r\n]|$)')
QUOTES_NOT_COVERED = (
    "Quotes in a TSV file were kept as text because of some of its rows, so one user's row "
    "may have changed how other users' rows were read."
)


class _Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]


def cut_delimited(file: UPath, fields: Sequence[Field], encoding: str) -> list[RecordRange]:
    """A line may lie inside a quoted field, so rows can be found only by following the quotes from the top."""
    header = _find_header(file, fields, encoding) if text_cuts.can_cut(file, encoding) else None
    if header is None:
        return []
    if header.delimiter == "\t" and not _quotes_are_syntax(file, header, encoding):
        return [span._replace(quoting=False) for span in text_cuts.cut(file, text_cuts.whole_lines)]
    rows = _rows_pattern(header.delimiter.encode(), codecs.lookup(encoding).name.startswith("utf-8"))
    top = re.compile(rb"(?:[^\r\n]*+%b){%d}" % (text_cuts.LINE_END, header.line) + rows)
    body = re.compile(rows)

    def whole_rows(data: bytes, line: int) -> int:
        found = (top if line == 1 else body).match(data)
        return found.end() if found else 0

    return list(text_cuts.cut(file, whole_rows))


def _rows_pattern(delimiter: bytes, skip_bom: bool) -> bytes:
    """Whole rows as `_cells` reads them, down to giving up on a line in which text follows a closing quote."""
    mark = re.escape(delimiter)
    field = rb""" *+(?:"[^"]*+(?:""[^"]*+)*+"|(?!")[^%b\r\n]*+)""" % mark
    bom = b"(?:%b)?+" % codecs.BOM_UTF8 if skip_bom else b""
    return rb"(?:%b%b(?:%b%b)*+(?!%b)[^\r\n]*+%b)*+" % (bom, field, mark, field, mark, text_cuts.LINE_END)


def read_delimited(
    file: UPath, fields: Sequence[Field], encoding: str, span: RecordRange | None = None, *, bare_tabs: bool = False
) -> Iterator[Row | Dropped]:
    """`bare_tabs` says that if tabs divide the fields, quotes are known to be text."""
    header = _find_header(file, fields, encoding)
    if header is None:
        return
    columns = [matching(field, header.names) for field in fields]
    width = max(place for place, name in enumerate(header.names, 1) if name.strip())
    header_keys = [name_key(name) for name in header.names[:width]]
    if span:
        quoting = span.quoting
    else:
        quoting = header.delimiter != "\t" or (not bare_tabs and _quotes_are_syntax(file, header, encoding))
    for row in _cells(file, header, encoding, quoting, span):
        if isinstance(row, Dropped):
            yield row
            continue
        line, cells, ends_line = row
        if not any(map(str.strip, cells)):
            continue
        # A row of another width has slipped, and its user column may hold anything.
        if len(cells) < width and not ends_line:
            raise truncated(file, line, f"its last row has {len(cells)} of {width} fields")
        if len(cells) < width or any(map(str.strip, cells[len(header.names) :])):
            yield malformed(line, f"{len(cells)} fields where the header has {width}")
        elif not _repeats_header(file, line, cells[:width], header_keys):
            yield Row(line, [[cells[place] for place in places] for places in columns])


def _repeats_header(file: UPath, line: int, cells: list[str], header_keys: list[str]) -> bool:
    """Files joined end to end repeat their header."""
    if len(cells[0]) > _LONGEST_NAME or name_key(cells[0]) not in header_keys:
        return False
    keys = [name_key(cell[:_LONGEST_NAME]) for cell in cells]
    if keys != header_keys and sorted(keys) == sorted(header_keys):
        raise DataError(
            f"{file}, line {line}: a second header puts the columns in another order. "
            "Give the two parts as separate files."
        )
    return keys == header_keys


def _find_header(file: UPath, fields: Sequence[Field], encoding: str) -> _Header | None:
    """The first line that, under some delimiter, names every wanted field. None if the file is blank."""
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_RECORD_SIZE))
    fields = [field for field in fields if not field.optional]
    delimiters = "\t,;|" if plain_name(file).endswith(".tsv") else ",;\t|"
    candidates = []
    lines = ((number, line) for number, line in enumerate(read_lines(file, encoding), 1) if line.strip())
    top = list(itertools.islice(lines, _HEADER_WITHIN_LINES))
    for number, line in top:
        for delimiter in delimiters:
            names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            candidates.append(_Header(number, delimiter, names))
            if all(matching(field, names) for field in fields):
                return candidates[-1]
    if not candidates:
        return None
    likeliest = _likeliest_header(candidates, fields)
    absent = next(field for field in fields if not matching(field, likeliest.names))
    raise missing_field(file, absent, filter(None, map(str.strip, likeliest.names)))


def _likeliest_header(candidates: list[_Header], fields: Sequence[Field]) -> _Header:
    def score(candidate: _Header) -> tuple[int, bool]:
        found = sum(bool(matching(field, candidate.names)) for field in fields)
        return found, sum(bool(name.strip()) for name in candidate.names) > 1

    return max(candidates, key=score)


def _body(file: UPath, header: _Header, encoding: str, span: RecordRange | None = None) -> Iterable[str]:
    return itertools.islice(read_lines(file, encoding, span), _lines_before(header, span) - _lines_skipped(span), None)


def _lines_skipped(span: RecordRange | None) -> int:
    return span.line - 1 if span else 0


def _lines_before(header: _Header, span: RecordRange | None) -> int:
    """The lines of the file above the span's first row."""
    return max(header.line, _lines_skipped(span))


def _cells(
    file: UPath, header: _Header, encoding: str, quoting: bool, span: RecordRange | None
) -> Iterator[tuple[int, list[str], bool] | Dropped]:
    """Each row's first line number, its cells, and whether a newline ends it."""
    above = _lines_before(header, span)
    start, size, last, exhausted = above + 1, 0, "", False
    tabs = len(header.names) - 1 if header.delimiter == "\t" else 0

    def lines() -> Iterator[str]:
        nonlocal size, last, exhausted
        for last in _body(file, header, encoding, span):
            size += len(last)
            if size > MAX_RECORD_SIZE:
                raise too_large(file, start)
            yield last
        exhausted = True

    reader = csv.reader(
        lines(),
        delimiter=header.delimiter,
        quoting=csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    while True:
        start, size = above + reader.line_num + 1, 0
        try:
            cells = next(reader)
            if tabs and above + reader.line_num > start and _swallows_a_row(cells, tabs):
                raise _reads_both_ways(file, start)
            yield start, cells, last.endswith("\n")
        except StopIteration:
            return
        except csv.Error:
            if exhausted:
                raise truncated(file, start, "a quote opens here and never closes") from None
            if above + reader.line_num > start:
                # The lines swallowed may be other users' rows, and the next line may be mid-field.
                raise DataError(
                    f"{file}, line {start}: a quote opens here and is not closed properly, so the rows "
                    'after it cannot be told apart. Close it, and write a quote inside a field as "".'
                ) from None
            yield malformed(start, 'text follows a closing quote; write a quote inside a field as ""')


def _swallows_a_row(cells: list[str], tabs: int) -> bool:
    """Whether a later line of a TSV record is a whole row by itself. Indented text is no row."""
    first, *rest = _LINE_END.split("\t".join(cells))
    if first.count("\t") < tabs:
        rest = rest[:-1]  # the last line holds the rest of the first one's row
    return any(line.count("\t") == tabs and "\t" in line.lstrip("\t") for line in rest)


def _reads_both_ways(file: UPath, line: int) -> DataError:
    return DataError(
        f"{file}, line {line}: the quote here either starts a field of several lines or is part of "
        "the text, and both readings fit. Export the data as CSV or JSON lines."
    )


def quoting_overruled(file: UPath, fields: Sequence[Field], encoding: str, spans: Sequence[RecordRange]) -> bool:
    """Whether a cell that looks quoted keeps its quotes because of the rest of the file. `spans` is the file's cut."""
    header = None if spans and spans[0].quoting else _find_header(file, fields, encoding)
    if header is None or header.delimiter != "\t":
        return False
    looks_quoted = any('"' in line and _QUOTED_CELL.search(line) for line in _body(file, header, encoding))
    return looks_quoted and (bool(spans) or not _quotes_are_syntax(file, header, encoding))


def _quotes_are_syntax(file: UPath, header: _Header, encoding: str) -> bool:
    """Spreadsheets quote the fields of a TSV file, and most other programs treat a quote as text."""
    tabs = len(header.names) - 1
    if not tabs or any(line.count("\t") != tabs for line in _body(file, header, encoding) if line.strip()):
        return True
    reader = csv.reader(_body(file, header, encoding), delimiter="\t", skipinitialspace=True, strict=True)
    joined = None
    try:
        for line, cells in enumerate(reader, header.line + 1):
            if joined is None and any("\n" in cell for cell in cells):
                joined = line
    except csv.Error:
        return False
    if joined is not None:
        raise _reads_both_ways(file, joined)
    return True
