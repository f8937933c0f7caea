"""Reads the sheets of an Excel workbook, each as a table of its own. A row's line is its number in the sheet.

A formula gives the result that was saved with it, and merged cells give their value to their first row only. A cell
that is a date needs no --date-order, and is taken as UTC.
"""

import contextlib
import datetime
import itertools
import logging
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from upath import UPath

from pipelines.dataset import DataError
from pipelines.dataset.errors import printable, quoted
from pipelines.formats.containers.sheets import SheetPath, sheet_path
from pipelines.formats.containers.zip_files import raise_if_storage_failed
from pipelines.formats.fields import (
    Field,
    Row,
    is_record_and_no_title,
    matching_indices,
    missing_field_error,
    name_key,
    row_above_header_error,
)
from pipelines.formats.inputs import is_workbook, open_bytes
from pipelines.records.record import Dropped, malformed

_MAX_ROWS_TO_FIND_HEADER = 50  # not counting blank ones
_MAX_NAME_LENGTH = 200
_EXACT_LIMIT = 10**15  # a spreadsheet keeps 15 digits of a number, and writes zeros for the rest
# XML cannot hold a control character, so Excel writes a carriage return as _x000D_.
_ESCAPED_CHARACTER = re.compile(r"_x(00[01][0-9A-F]|005F)_")
_log = logging.getLogger("usertune.prepare")

# It warns of styles and extensions that it cannot keep, and none of those is read.
warnings.filterwarnings("ignore", category=UserWarning, module="openpyxl")

_NumberedCells = tuple[int, Sequence[object]]


def with_sheets_for_workbooks(files: Sequence[UPath], *, has_users: bool) -> list[UPath]:
    """Returns the files with each workbook replaced by its sheets. It warns of each sheet that it passes over."""
    tables = {str(file): file for file in files if not is_workbook(file)}
    for file in filter(is_workbook, files):
        with _open_workbook(file) as workbook:
            for sheet in workbook.worksheets:
                path = sheet_path(file, sheet.title)
                if str(path) in tables or not any(_filled_rows(file, sheet)):
                    continue
                if reason := _why_passed_over(file, sheet, has_users):
                    _log.warning("Warning: the sheet %s is not read, since %s.", printable(str(path)), reason)
                else:
                    tables[str(path)] = path
    if not tables:
        raise DataError(f"{files[0]} has no visible sheet that holds a table. Check that this is the right input.")
    return sorted(tables.values(), key=str)


def _why_passed_over(file: UPath, sheet: Any, has_users: bool) -> str | None:
    """Returns why a sheet is not read unless it is named, or None if it is read.

    A sheet that merely lacks the fields is not passed over: one row that looked like a header would then decide
    whether the others are read.
    """
    if sheet.sheet_state != "visible":
        return "it is hidden. Name it as an input to read it"
    if has_users and all(sum(map(_is_filled, cells)) == 1 for _, cells in _filled_rows(file, sheet)):
        return "none of its rows has two cells, for a user and a text"
    return None


def read_sheet(file: UPath, fields: Sequence[Field]) -> Iterator[Row | Dropped]:
    """Yields the rows of the sheet. Blank rows and repeats of the header are skipped."""
    if not isinstance(file, SheetPath):
        raise DataError(f"{file} is not named as a workbook. Give it a name that ends in .xlsx.")
    with _open_workbook(file.workbook) as workbook:
        sheets = {sheet.title: sheet for sheet in workbook.worksheets}
        if file.name not in sheets:
            raise DataError(f"There is no sheet {file}. Choose one of {', '.join(map(quoted, sheets))}.")
        rows = _filled_rows(file.workbook, sheets[file.name])
        names = _find_header(file, rows, fields, has_other_sheets=len(sheets) > 1)
        header_keys = _name_keys(names)
        columns_by_field = [(field, matching_indices(field, names)) for field in fields]
        for line, cells in rows:
            if _repeats_header(file, line, cells, header_keys):
                continue
            if any(map(_is_filled, cells[len(header_keys) :])):
                _refuse_second_header(file, line, cells, fields)
                # Its cells may have shifted, and then its user column holds anything.
                yield malformed(line, "a cell lies beyond the header's last column")
                continue
            padded = [*cells, *[None] * (len(names) - len(cells))]
            values = [
                [_spell_cell(file, line, field, padded[column]) for column in columns]
                for field, columns in columns_by_field
            ]
            yield Row(line, values)


@contextlib.contextmanager
def _open_workbook(file: UPath) -> Iterator[Any]:
    """Opens a workbook to stream its rows, with the results that were saved for its formulas."""
    import openpyxl  # it is slow to import, and most jobs have no workbook

    with open_bytes(file, lambda: 1) as stream:
        with _explain_damage(file):
            reader = openpyxl.reader.excel.ExcelReader(stream, read_only=True, data_only=True, keep_links=False)
            reader.read()  # as `load_workbook` does, which leaves out a sheet whose content is missing
            if len(reader.wb.sheetnames) != len(reader.parser.sheets):
                raise ValueError("a sheet is missing")
        with contextlib.closing(reader.wb) as workbook:
            yield workbook


@contextlib.contextmanager
def _explain_damage(file: UPath) -> Iterator[None]:
    """Turns any error of openpyxl, which has no class of its own for them, into a DataError."""
    try:
        yield
    except Exception as error:
        raise_if_storage_failed(error)
        problem = printable(" ".join(str(error).split()))[:200] or type(error).__name__
        raise DataError(
            f"{file} is truncated, damaged, locked with a password or not an Excel workbook ({problem}). "
            "Save it again as .xlsx, without a password."
        ) from None


def _filled_rows(file: UPath, sheet: Any) -> Iterator[_NumberedCells]:
    """Yields each row that is not blank, with its number."""
    sheet.reset_dimensions()  # some programs state too small a size, and the library would stop there
    with _explain_damage(file):
        for line, cells in enumerate(sheet.iter_rows(values_only=True), 1):
            if any(map(_is_filled, cells)):
                yield line, cells


def _is_filled(cell: object) -> bool:
    return cell is not None and bool(str(cell).strip())


def _find_header(
    file: UPath, rows: Iterator[_NumberedCells], fields: Sequence[Field], has_other_sheets: bool
) -> list[str]:
    """Consumes the rows up to the header, and returns its names.

    The header is the first row that names any of the fields, and it must name all that are required. A search that went
    on for a better row could find it in someone's text.
    """
    likeliest: list[str] = []
    rows_above: list[_NumberedCells] = []
    for line, cells in itertools.islice(rows, _MAX_ROWS_TO_FIND_HEADER):
        names = ["" if cell is None else _unescape(str(cell)) for cell in cells]
        if any(matching_indices(field, names) for field in fields):
            likeliest = names
            break
        rows_above.append((line, cells))
        if len(_filled(likeliest)) < 2:  # a single cell is more likely a title
            likeliest = names
    for field in fields:
        if likeliest and not field.optional and not matching_indices(field, likeliest):
            if has_other_sheets:
                remedy = field.remedy or f"Name one with {field.option}."
                field = field._replace(remedy=f"{remedy} To read only some sheets, give each as {file.parent}/SHEET.")
            raise missing_field_error(file, field, _filled(likeliest))
    for line, cells in rows_above:
        if is_record_and_no_title(list(map(_is_filled, cells)), fields, likeliest):
            raise row_above_header_error(file, line)
    return likeliest


def _refuse_second_header(file: UPath, line: int, cells: Sequence[object], fields: Sequence[Field]) -> None:
    if {field.key for field in fields if not field.optional} <= set(_name_keys(cells)):
        raise DataError(f"{file}, line {line}: a second header has other columns. Give each part its own sheet.")


def _filled(names: Sequence[str]) -> list[str]:
    return [name.strip() for name in names if name.strip()]


def _name_keys(cells: Sequence[object]) -> list[str]:
    """Returns the cells as names are compared, without the empty ones at the end."""
    keys = ["" if cell is None else name_key(str(cell)[:_MAX_NAME_LENGTH]) for cell in cells]
    while keys and not keys[-1]:
        keys.pop()
    return keys


def _repeats_header(file: UPath, line: int, cells: Sequence[object], header_keys: list[str]) -> bool:
    """Returns whether the row is the header again, as in tables pasted one below another. Refuses another order."""
    if not set(_name_keys(cells[:1])) <= set(header_keys):
        return False
    keys = _name_keys(cells)
    if keys != header_keys and sorted(filter(None, keys)) == sorted(filter(None, header_keys)):
        raise DataError(
            f"{file}, line {line}: a second header puts the columns in another order. Give each part its own sheet."
        )
    return keys == header_keys


def _spell_cell(file: UPath, line: int, field: Field, value: object) -> object:
    """Returns the value as a text file would spell it. A boolean or an empty cell stays as it is."""
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return _unescape(value)
    if field.is_id and (change := _how_id_was_changed(value)):
        raise DataError(
            f"{file}, line {line}: the id in {field.name!r} is stored as {change}, so it may not be the id that was "
            "entered. Format the column as text, and fill it again from the original data."
        )
    return str(int(value)) if isinstance(value, float) and value.is_integer() else str(value)


def _how_id_was_changed(value: object) -> str | None:
    """Returns what a spreadsheet made of an id if that could split one person in two, or merge two, and else None."""
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return "a date or a time"  # as MAR1 and 1-2 become
    if isinstance(value, int | float) and not abs(value) < _EXACT_LIMIT:
        return "a number of over 15 digits"
    if isinstance(value, float) and not value.is_integer():
        return "a fraction"  # 1.1 and 1.10 become one number
    return None


def _unescape(text: str) -> str:
    return _ESCAPED_CHARACTER.sub(lambda match: chr(int(match[1], 16)), text)
