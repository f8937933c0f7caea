"""Defines what all table formats share: the fields to read, how their names match, and the shape of a row."""

import functools
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from upath import UPath

from pipelines.dataset import DataError
from pipelines.dataset.errors import quoted

ENCODING_REMEDY = "save the file as UTF-8, or name its encoding with --encoding"
_MAX_FIELDS_LISTED = 40  # in a message


class Field(NamedTuple):
    """A column or JSON key that a source wants to read."""

    name: str
    option: str  # the command-line option that sets the name
    optional: bool = False  # whether a file may lack it
    remedy: str = ""  # what to tell the user if a file lacks it; by default, to use the option
    is_id: bool = False  # whether it says whose the row is: it names a user or a conversation
    is_simple: bool = False  # whether it is a date, a number or a category, which unlike a text holds no tab
    is_in_other_files: bool = False  # if so the name is right, and a JSON file in which no row has it is no mistake

    @property
    def key(self) -> str:
        """Returns the name in the form in which names are compared."""
        return name_key(self.name)


class MissingField(DataError):
    """The file is readable, but lacks a field that is required."""

    field_name = ""


class Row(NamedTuple):
    """One row of a table, reduced to the fields that were asked for."""

    line: int
    values: list[list[object]]  # for each wanted field, the value of every column that has its name


@functools.lru_cache(maxsize=1 << 12)
def name_key(name: str) -> str:
    """Returns the form in which field names are compared, so that `User ID`, `user_id` and ` userId` are equal.

    A leading underscore is kept, because `_id` is a database's row number and is not `id`.
    """
    without_spaces = re.sub(r"\s+", "", name)
    return re.sub(r"(?<=[^_.])[_-]+", "", without_spaces).casefold()


def matching_indices(field: Field, names: Sequence[str]) -> list[int]:
    """Returns the indices of the names that match the field. An exact match hides looser ones, as `id` does `ID`."""
    exact = [index for index, name in enumerate(names) if name == field.name]
    if exact:
        return exact
    return [index for index, name in enumerate(names) if name_key(name) == field.key]


def missing_field_error(file: UPath, field: Field, found: Iterable[str]) -> DataError:
    """Returns the error for a file that lacks `field` and has the fields named in `found`.

    It is a MissingField, unless the names are unreadable, which points to a wrong encoding.
    """
    names = list(dict.fromkeys(found))
    if any("\0" in name or not is_unicode(name) for name in names):
        return DataError(f"{file}, line 1: the header is not readable text; {ENCODING_REMEDY}.")
    listed = ", ".join(map(quoted, names[:_MAX_FIELDS_LISTED]))
    if len(names) > _MAX_FIELDS_LISTED:
        listed += ", ..."
    remedy = field.remedy or f"Name one with {field.option}."
    error = MissingField(f"{file} has no field {field.name!r}. Fields found: {listed or 'none'}. {remedy}")
    error.field_name = field.name
    return error


def is_record_and_no_title(is_filled: Sequence[bool], fields: Sequence[Field], names: Sequence[str]) -> bool:
    """Returns whether a row above a header with these `names` fills several cells, all required fields among them."""
    columns = [column for field in fields if not field.optional for column in matching_indices(field, names)]
    fills_columns = all(column < len(is_filled) and is_filled[column] for column in columns)
    return bool(columns) and fills_columns and sum(is_filled) > 1


def row_above_header_error(file: UPath, line: int) -> DataError:
    """Returns the error for a row that would be lost if it were taken for a title."""
    return DataError(
        f"{file}, line {line}: a row lies above the header. Move the header to the first row, "
        "or remove this row if it is a title."
    )


def is_unicode(text: str) -> bool:
    """Returns whether the text is free of lone surrogates, which is what the readers turn undecodable bytes into."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
