"""Decides whether the quotes in a TSV file enclose its fields, or are part of its text.

Spreadsheets and CSV libraries quote a field that holds a tab, a line break or a quote. Most other programs write the
text as it is. No user's row may change how another's is read, so each row has only one reading that is ever chosen
without --tsv-quotes: quoted if its quotes work as quoting, and as it is written if they do not. A file that has both
kinds of row stops the job.
"""

import csv
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from upath import UPath

from pipelines.dataset import DataError
from pipelines.records.record import MAX_RECORD_SIZE

QUOTES_ARE_TEXT = "text"
QUOTES_ARE_SYNTAX = "syntax"
TSV_QUOTES = (QUOTES_ARE_TEXT, QUOTES_ARE_SYNTAX)  # the values of --tsv-quotes
# For a public corpus, which has no users to keep apart: a file with both kinds of row gets the likelier reading.
LIKELIER_READING = "likelier"

TSV_QUOTES_REMEDY = (
    "Pass --tsv-quotes text if quotes are part of the text, or --tsv-quotes syntax if they enclose fields, "
    "as a spreadsheet writes them."
)


class TsvBody(NamedTuple):
    """The lines below a TSV file's header."""

    file: UPath
    read: Callable[[], Iterable[str]]  # reads them from the first, each time that it is called
    first_line: int
    header_tabs: int
    fewest_tabs: int  # that a row can have; fewer than the header's if its last columns have no names
    one_cell_makes_a_row: bool  # as in data without users; otherwise a row needs both an id and a text


class _QuotedParse(NamedTuple):
    """What goes wrong if quotes are taken as syntax: the first line of the first such row, or None."""

    broken_row: int | None  # a quote never closes, or text follows it
    swallowing_row: int | None  # a quoted field spans a line that could be a row
    joining_row: int | None  # a quoted field spans lines of any kind


def quotes_option(tsv_quotes: str | None) -> dict[str, str]:
    """Checks --tsv-quotes, and returns it as a manifest's settings hold it: only if it was given."""
    if tsv_quotes is None:
        return {}
    if tsv_quotes not in TSV_QUOTES:
        raise DataError(f"There is no --tsv-quotes {tsv_quotes!r}. Choose {' or '.join(TSV_QUOTES)}.")
    return {"tsv_quotes": tsv_quotes}


def quotes_are_syntax(body: TsvBody, may_guess: bool) -> bool:
    """Returns whether quotes enclose the file's fields. Raises DataError if the rows leave that in doubt."""
    broken_row, swallowing_row, joining_row = _parse_with_quoting(body, may_guess)
    if broken_row is not None:
        quoted_line = _find_sign_of_quoting(body)
        if quoted_line is None:
            return False
        if not may_guess:
            raise DataError(
                f"{body.file}, line {broken_row}: the quotes here do not enclose a field, but those in line "
                f"{quoted_line} may. {TSV_QUOTES_REMEDY}"
            )
        if _every_line_is_a_row(body):
            return False
    if swallowing_row is None and joining_row is not None and not may_guess and _could_be_unquoted(body):
        swallowing_row = joining_row  # the lines that it joins may be rows, with or without an owner
    if swallowing_row is not None:
        raise DataError(
            f"{body.file}, line {swallowing_row}: the quote here either starts a field of several lines or is part "
            f"of the text, and both readings fit. {TSV_QUOTES_REMEDY}"
        )
    return True


def _every_line_is_a_row(body: TsvBody) -> bool:
    return all(line.count("\t") == body.header_tabs for line in body.read() if line.strip())


def _could_be_unquoted(body: TsvBody) -> bool:
    """Returns whether every line has tabs enough for a row, as in any file of several columns that quotes nothing."""
    return body.header_tabs > 0 and all(line.count("\t") >= body.fewest_tabs for line in body.read() if line.strip())


def _quoting_reader(lines: Iterable[str]) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter="\t", skipinitialspace=True, strict=True)


def _parse_with_quoting(body: TsvBody, may_guess: bool) -> _QuotedParse:
    row_lines: list[str] = []

    def recorded_lines() -> Iterator[str]:
        for line in body.read():
            row_lines.append(line)
            yield line

    reader = _quoting_reader(recorded_lines())
    row_start = body.first_line
    broken_row = swallowing_row = joining_row = None
    while True:
        try:
            next(reader)
        except StopIteration:
            return _QuotedParse(broken_row, swallowing_row, joining_row)
        except csv.Error:
            # The reader also gives up on a field that is too long, though its quotes may be in order.
            if not may_guess and sum(map(len, row_lines)) > csv.field_size_limit():
                raise DataError(
                    f"{body.file}, line {row_start}: the quote here is part of the text, or else starts a field that "
                    f"is over the limit of {MAX_RECORD_SIZE >> 20} MiB. {TSV_QUOTES_REMEDY}"
                ) from None
            broken_row = broken_row or row_start
        else:
            if len(row_lines) > 1:
                joining_row = joining_row or row_start
                if _swallows_a_row(row_lines, body):
                    swallowing_row = swallowing_row or row_start
        row_start += len(row_lines)
        row_lines.clear()


def _swallows_a_row(row_lines: list[str], body: TsvBody) -> bool:
    """Returns whether a later line of a quoted row could be someone else's row."""
    first_line, *later_lines = row_lines
    if _could_be_a_row(first_line, body):
        return any(_could_be_a_row(line, body) for line in later_lines)
    # The last line holds the cells that the first one lacks, so it may well have as many tabs as a row.
    return any(_could_be_a_row(line, body) and line.count("\t") == body.header_tabs for line in later_lines[:-1])


def _could_be_a_row(line: str, body: TsvBody) -> bool:
    """Returns whether the line has tabs enough for a row. Tabs that only indent it count if one cell is enough."""
    has_cells_enough = bool(line.strip()) if body.one_cell_makes_a_row else "\t" in line.lstrip("\t")
    return has_cells_enough and line.count("\t") >= body.fewest_tabs


def _find_sign_of_quoting(body: TsvBody) -> int | None:
    """Returns the number of a line that a file without its broken rows might have read as quoted, or None.

    That is a line with a properly quoted field, or one that could be part of a quoted field of several lines.
    """
    has_open_quote = follows_open_quote = False
    fragment_line = None
    for number, line in enumerate(body.read(), body.first_line):
        if follows_open_quote and line.strip() and line.count("\t") < body.fewest_tabs:
            return number
        follows_open_quote = False
        if '"' not in line:
            continue
        if not _could_be_a_row(line, body):
            fragment_line = fragment_line or number
        if not any(cell.lstrip(" ").startswith('"') for cell in line.split("\t")):
            continue
        if _parses([line]):
            return number
        follows_open_quote = _parses([line, '"'])
        has_open_quote = has_open_quote or follows_open_quote
    return fragment_line if has_open_quote else None


def _parses(lines: list[str]) -> bool:
    """Returns whether the lines start with a row whose quotes work as quoting."""
    try:
        next(_quoting_reader(lines))
    except csv.Error:
        return False
    return True
