"""What the table formats share: matching field names, and the shape of a row."""

import functools
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from upath import UPath

from pipelines.dataset import DataError
from pipelines.dataset.errors import quoted

ENCODING_REMEDY = "save the file as UTF-8, or name its encoding with --encoding"
_FIELDS_LISTED = 40


class Field(NamedTuple):
    name: str
    option: str  # the command-line option that sets the name
    optional: bool = False  # a file may lack it
    remedy: str = ""  # for a file that lacks it, if there is more to say than to use the option

    @property
    def key(self) -> str:
        return name_key(self.name)


class MissingField(DataError):
    """The file is readable, and has other fields."""


class Row(NamedTuple):
    line: int
    values: list[list[object]]  # for each wanted field, the value of every column that has its name


@functools.lru_cache(maxsize=1 << 12)
def name_key(name: str) -> str:
    """`User ID`, `user_id` and ` userId` name the same field. `_id` is a database's row number, and is not `id`."""
    return re.sub(r"(?<=[^_.])[_-]+", "", re.sub(r"\s+", "", name)).casefold()


def matching(field: Field, names: Sequence[str]) -> list[int]:
    """The places of the names that match. An exact match hides looser ones, as `id` does `ID`."""
    exact = [place for place, name in enumerate(names) if name == field.name]
    return exact or [place for place, name in enumerate(names) if name_key(name) == field.key]


def missing_field(file: UPath, field: Field, found: Iterable[str]) -> DataError:
    names = list(dict.fromkeys(found))
    if any("\0" in name or not is_unicode(name) for name in names):
        return DataError(f"{file}, line 1: the header is not readable text; {ENCODING_REMEDY}.")
    listed = ", ".join(map(quoted, names[:_FIELDS_LISTED])) + (", ..." if names[_FIELDS_LISTED:] else "")
    remedy = field.remedy or f"Name one with {field.option}."
    return MissingField(f"{file} has no field {field.name!r}. Fields found: {listed or 'none'}. {remedy}")


def is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
