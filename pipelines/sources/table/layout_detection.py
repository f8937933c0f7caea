"""Works out a table's layout from the first rows of a file, where the options leave it open."""

import contextlib
import itertools
from collections.abc import Mapping

from upath import UPath

from pipelines.dataset import DataError
from pipelines.formats.cells import BadFile, BadRow
from pipelines.formats.fields import Field, MissingField, Row, name_key
from pipelines.records.record import Dropped
from pipelines.sources.table.chats import Roles, read_turns
from pipelines.sources.table.columns import CONTENT_PURPOSES, DEFAULT_LAYOUTS, choose_fields
from pipelines.sources.table.file_formats import read_table

_ROWS_SAMPLED_FOR_LAYOUT = 1000
_ROWS_SAMPLED_FOR_CHATS = 100


def detect_fields(file: UPath, requested: dict[str, str], encoding: str) -> dict[str, Field]:
    """Returns the field for each purpose, given the names that the options have `requested`.

    If no option names the content, it is the first of the `DEFAULT_LAYOUTS` that the file has. A --text-field called
    `messages` or `conversations` is read as chats if it holds lists of turns.
    """
    content_purposes = requested.keys() & CONTENT_PURPOSES
    if not content_purposes:
        return choose_fields(requested | _detect_layout(file, encoding))
    may_be_chats = content_purposes == {"text"} and name_key(requested["text"]) in ("messages", "conversations")
    if may_be_chats and _holds_chats(file, requested["text"], encoding):
        requested = {("messages" if purpose == "text" else purpose): name for purpose, name in requested.items()}
    return choose_fields(requested)


def _detect_layout(file: UPath, encoding: str) -> dict[str, str]:
    """Returns the first default layout whose fields the file has.

    If it has none, this is the first of all, and reading the file then reports the missing field.
    """
    for layout in DEFAULT_LAYOUTS:
        with contextlib.suppress(MissingField):
            _check_layout(file, layout, encoding)
            return layout
    return DEFAULT_LAYOUTS[0]


def _check_layout(file: UPath, layout: Mapping[str, str], encoding: str) -> None:
    """Raises MissingField if the file lacks the layout's fields, and DataError if it mixes it with a later layout.

    Without the second check, one row with `text` among chats would decide that all the chats are empty texts.
    """
    later_layouts = DEFAULT_LAYOUTS[DEFAULT_LAYOUTS.index(layout) + 1 :]
    fields: dict[str, Field] = {}
    for candidate in (layout, *later_layouts):
        for name in candidate.values():
            fields[name] = Field(name, "", optional=name not in layout.values())
    for row in itertools.islice(read_table(file, fields.values(), encoding), _ROWS_SAMPLED_FOR_LAYOUT):
        if isinstance(row, Dropped):
            continue
        filled_names = {name for name, values in zip(fields, row.values, strict=True) if any(map(_is_content, values))}
        empty_purposes = [purpose for purpose, name in layout.items() if name not in filled_names]
        if not empty_purposes:
            continue
        for other_layout in later_layouts:
            if filled_names.issuperset(other_layout.values()):
                empty_purpose = empty_purposes[0]
                empty_name = layout[empty_purpose]
                other_purpose, other_name = list(other_layout.items())[-1]
                raise DataError(
                    f"{file}, line {row.line}: this row has {other_name!r} in place of {empty_name!r}, so the layout "
                    f"is not clear. Say what to read, with --{other_purpose}-field {other_name} or "
                    f"--{empty_purpose}-field {empty_name}."
                )


def _is_content(value: object) -> bool:
    """Returns whether a cell is neither empty nor only digits, since a column `messages` may also be a count."""
    return bool(value) and not (isinstance(value, str) and value.isdecimal())


def _holds_chats(file: UPath, name: str, encoding: str) -> bool:
    """Returns whether the named field is a list of turns in any of the file's first rows."""
    rows = read_table(file, [Field(name, "--text-field")], encoding)
    for row in itertools.islice(rows, _ROWS_SAMPLED_FOR_CHATS):
        with contextlib.suppress(BadRow, BadFile):
            if isinstance(row, Row) and any(read_turns(value, Roles(), None) for value in row.values[0]):
                return True
    return False
