"""Looks at the first rows of the input before the job starts, to tell a mistyped field from one that some files lack.

It also warns of fields that would otherwise go unread without a word. Nothing found here changes what a row is read
as: at most, it decides whether the job stops.
"""

import contextlib
import dataclasses
import itertools
import logging
from collections.abc import Mapping, Sequence

from upath import UPath

from pipelines.dataset import DataError
from pipelines.dataset.errors import printable
from pipelines.formats.delimited.tsv_quotes import QUOTES_ARE_TEXT
from pipelines.formats.fields import Field, MissingField, Row, name_key
from pipelines.sources.table.columns import PROMPT_PREFIX, is_chat_layout
from pipelines.sources.table.file_formats import TableFiles

_FILES_SURVEYED = 1000
_ROWS_SAMPLED = 1000
_SYSTEM_NAMES = ("system", "system_prompt", "system_message")
_SECOND_PROMPT_NAMES = ("input", "context")
_log = logging.getLogger("usertune.prepare")


def first_file_with(name: str | None, files: Sequence[UPath], table_files: TableFiles) -> UPath:
    """Returns the first file that has the field, or the first of all if none has it or there is no `name`."""
    if name is None or len(files) == 1:
        return files[0]
    return next((file for file in files if _has_field(file, Field(name, ""), table_files)), files[0])


def allow_absent_fields(
    files: Sequence[UPath], fields: Mapping[str, Field], table_files: TableFiles
) -> dict[str, Field]:
    """Returns the fields, marking those that a row may well lack and that some file has. It warns of files without.

    JSON has no header, so a small file may lack such a field by chance, as a day on which only bots wrote lacks `user`.
    """
    marked = dict(fields)
    if len(files) == 1 or not any(map(table_files.has_keyed_rows, files)):
        return marked
    for purpose, field in fields.items():
        may_be_absent = purpose in ("user", "system", "reply") or purpose.startswith(PROMPT_PREFIX)
        if may_be_absent and any(_has_field(file, field, table_files) for file in files):
            marked[purpose] = field._replace(is_in_other_files=True)
            _warn_of_files_without(field, files, table_files)
    return marked


def _has_field(file: UPath, field: Field, table_files: TableFiles) -> bool | None:
    """Returns whether the file has the field, or None if it has no rows or cannot be read, which the job reports."""
    try:
        rows = _for_names_only(table_files).read(file, [field])
        return any(isinstance(row, Row) for row in itertools.islice(rows, _ROWS_SAMPLED)) or None
    except MissingField:
        return False
    except DataError:
        return None


def _warn_of_files_without(field: Field, files: Sequence[UPath], table_files: TableFiles) -> None:
    surveyed = filter(table_files.has_keyed_rows, files[:_FILES_SURVEYED])
    lacking = [file for file in surveyed if _has_field(file, field, table_files) is False]
    if lacking:
        at_least = "at least " if len(files) > _FILES_SURVEYED else ""
        others = f", nor have {at_least}{len(lacking) - 1:,} other files" if len(lacking) > 1 else ""
        _log.warning(
            "Warning: %s has no field %r%s. There it counts as blank in every row. If it has another name, rename it.",
            printable(str(lacking[0])),
            field.name,
            others,
        )


def warn_of_unread_fields(file: UPath, fields: Mapping[str, Field], table_files: TableFiles) -> None:
    """Warns if the file's first rows fill a field that seems to be part of their chats, and that no option reads."""
    remedies = {}
    if is_chat_layout(fields) and "system" not in fields:
        for name in _SYSTEM_NAMES:
            remedies[name] = f"To store it as the system turn, pass --system-field {name}."
    if "prompt" in fields:
        for name in _SECOND_PROMPT_NAMES:
            remedies[name] = (
                f"If it is part of the prompt, pass --prompt-field {fields['prompt'].name} --prompt-field {name}."
            )
    for name in _filled_unread_fields(file, list(remedies), fields, table_files):
        _log.warning("Warning: the field %r of %s is not read. %s", name, printable(str(file)), remedies[name])


def _filled_unread_fields(
    file: UPath, names: Sequence[str], fields: Mapping[str, Field], table_files: TableFiles
) -> list[str]:
    read_keys = {field.key for field in fields.values()}
    candidates = [Field(name, "", optional=True) for name in names if name_key(name) not in read_keys]
    if not candidates:
        return []
    filled = set()
    with contextlib.suppress(DataError):  # reading the file reports it
        rows = _for_names_only(table_files).read(file, [*candidates, *fields.values()])
        for row in itertools.islice(rows, _ROWS_SAMPLED):
            if isinstance(row, Row):
                filled |= {field.name for field, cells in zip(candidates, row.values, strict=False) if any(cells)}
    return sorted(filled)


def _for_names_only(table_files: TableFiles) -> TableFiles:
    """Returns a reader that takes a TSV's quotes as text, since that needs no scan of the file."""
    return dataclasses.replace(table_files, tsv_quotes=QUOTES_ARE_TEXT)
