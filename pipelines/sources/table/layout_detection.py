"""Works out a table's layout from the first rows of a file, where the options leave it open.

No user's row may change how another's is read. So a layout that was worked out comes with a `LayoutCheck`, which stops
the job at any row of any file that another layout would have read differently.
"""

import contextlib
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from upath import UPath

from pipelines.dataset import DataError
from pipelines.formats.cells import BadFile, BadRow, CellValues
from pipelines.formats.delimited.tsv_quotes import QUOTES_ARE_TEXT
from pipelines.formats.fields import Field, MissingField, Row, name_key
from pipelines.records.record import Dropped
from pipelines.sources.table.chats import list_turns, read_turns
from pipelines.sources.table.columns import CONTENT_PURPOSES, DEFAULT_LAYOUTS, choose_fields
from pipelines.sources.table.file_formats import TableFiles
from pipelines.sources.table.speakers import Roles

_ROWS_SAMPLED_FOR_LAYOUT = 1000
_ROWS_SAMPLED_FOR_FIELDS = 100
_CHAT_FIELD_NAMES = ("messages", "conversations")
_PERSON_FIELD_NAMES = (
    *("user", "user_id", "user_name", "customer", "customer_id", "client_id", "account_id", "author_id"),
    *("member_id", "person_id", "patient_id", "sender", "sender_id", "email", "email_address"),
)

Layout = Mapping[str, str]  # the names of the fields that hold the content, by purpose


@dataclass(frozen=True)
class LayoutCheck(ABC):
    """Confirms, row by row, a layout that the options did not name."""

    fields: tuple[Field, ...]  # those that it needs to see

    @abstractmethod
    def check(self, values: Sequence[CellValues]) -> None:
        """Raises BadFile if a row with these values for the `fields` calls for another layout."""

    @abstractmethod
    def check_header(self, file: UPath, files: TableFiles) -> None:
        """Raises DataError if the file has a header, and it calls for another layout."""


@dataclass(frozen=True)
class _DefaultLayoutCheck(LayoutCheck):
    """Confirms that `chosen` is the first of the default layouts that each row has."""

    chosen: Layout
    candidates: tuple[Layout, ...]
    requested: Mapping[str, str]  # the names that the options give, by purpose

    def check_header(self, file: UPath, files: TableFiles) -> None:
        # Otherwise the search for the chosen fields would pass the header, and might find them in someone's text.
        if files.has_header(file) and self.chosen not in (layouts := _layouts_in_header(file, self.requested, files)):
            raise DataError(
                f"{file} seems to have another layout than the first file. Give all the files the same columns, or "
                f"say which to read, with {_options_for(layouts[0])} or {_options_for(self.chosen)}."
            )

    def check(self, values: Sequence[CellValues]) -> None:
        present = {field.name: cells for field, cells in zip(self.fields, values, strict=True) if cells}
        own_layout = next((layout for layout in self.candidates if present.keys() >= set(layout.values())), None)
        if own_layout == self.chosen:
            return
        filled = {name for name, cells in present.items() if _has_content(name, cells)}
        if own_layout is None:
            unread = filled.difference(self.chosen.values())
            own_layout = next((layout for layout in self.candidates if unread.intersection(layout.values())), None)
        if own_layout and filled:
            raise BadFile(_unclear_layout(self.chosen, own_layout))


@dataclass(frozen=True)
class _ChatsOrTextsCheck(LayoutCheck):
    """Confirms that a --text-field with a name like `messages` holds only chats, or only texts."""

    holds_chats: bool

    def check_header(self, file: UPath, files: TableFiles) -> None:
        """Does nothing, since chats and texts have the same header."""

    def check(self, values: Sequence[CellValues]) -> None:
        for value in values[0]:
            if self.holds_chats:
                disagrees = isinstance(value, str) and bool(value.strip()) and not _is_chat(value)
            else:
                disagrees = _is_chat(value)
            if disagrees:
                name = self.fields[0].name
                raise BadFile(
                    f"{name!r} holds a chat in some rows and plain text in others. To read the chats, pass "
                    f"--messages-field {name} in place of --text-field. To read it all as text, rename the field."
                )


def detect_fields(
    file: UPath, requested: dict[str, str], files: TableFiles
) -> tuple[dict[str, Field], LayoutCheck | None]:
    """Returns the field for each purpose, given the names that the options have `requested`, and what to check.

    If no option names the content, it is the first of the `DEFAULT_LAYOUTS` that the file has. A --text-field called
    `messages` or `conversations` is read as chats if it holds lists of turns.
    """
    content_purposes = requested.keys() & CONTENT_PURPOSES
    if not content_purposes:
        layout = _detect_layout(file, requested, files)
        return choose_fields(requested | dict(layout)), _check_for_default_layout(layout, requested)
    if content_purposes != {"text"} or name_key(requested["text"]) not in _CHAT_FIELD_NAMES:
        return choose_fields(requested), None
    field = Field(requested["text"], "--text-field")
    holds_chats = _holds_chats(_sample_rows(file, [field], requested, files))
    if holds_chats:
        requested = {("messages" if purpose == "text" else purpose): name for purpose, name in requested.items()}
    return choose_fields(requested), _ChatsOrTextsCheck((field,), holds_chats)


def find_person_fields(file: UPath, fields: Mapping[str, Field], files: TableFiles) -> tuple[str, ...]:
    """Returns those names, of fields that identify people, which the file's first rows have and no option reads."""
    read_keys = {field.key for field in fields.values()}
    candidates = [Field(name, "", optional=True) for name in _PERSON_FIELD_NAMES if name_key(name) not in read_keys]
    # Only the names matter here, and this reading of quotes needs no scan of the file.
    rows = replace(files, tsv_quotes=QUOTES_ARE_TEXT).read(file, [*candidates, *fields.values()])
    found = set()
    with contextlib.suppress(DataError):  # reading the file reports it
        for row in itertools.islice(rows, _ROWS_SAMPLED_FOR_FIELDS):
            if isinstance(row, Row):
                found |= {field.name for field, cells in zip(candidates, row.values, strict=False) if cells}
    return tuple(sorted(found))


def _check_for_default_layout(chosen: Layout, requested: Mapping[str, str]) -> LayoutCheck:
    # A layout cannot be chosen if an option gives one of its fields another purpose.
    taken_keys = set(map(name_key, requested.values()))
    candidates = tuple(layout for layout in DEFAULT_LAYOUTS if taken_keys.isdisjoint(layout.values()))
    names = dict.fromkeys(name for layout in candidates for name in layout.values())
    fields = tuple(Field(name, "", optional=True) for name in names)
    return _DefaultLayoutCheck(fields, chosen, candidates, requested)


def _detect_layout(file: UPath, requested: Mapping[str, str], files: TableFiles) -> Layout:
    """Returns the first default layout whose fields the file has.

    If it has none, this is the first of all, and reading the file then reports the missing field.
    """
    layouts = _layouts_in_header(file, requested, files) if files.has_header(file) else DEFAULT_LAYOUTS
    for layout in layouts:
        with contextlib.suppress(MissingField):
            _check_first_rows(file, layout, requested, files)
            return layout
    return DEFAULT_LAYOUTS[0]


def _layouts_in_header(file: UPath, requested: Mapping[str, str], files: TableFiles) -> Sequence[Layout]:
    """Returns the default layouts that the file's earliest possible header has. A later line is someone's text."""
    fields_by_layout = [
        [Field(name, "") for name in (*requested.values(), *layout.values())] for layout in DEFAULT_LAYOUTS
    ]
    header = files.find_header(file, fields_by_layout)
    if header is None:
        return DEFAULT_LAYOUTS  # reading the file reports what is missing
    return list(itertools.compress(DEFAULT_LAYOUTS, map(header.names_all, fields_by_layout)))


def _check_first_rows(file: UPath, layout: Layout, requested: Mapping[str, str], files: TableFiles) -> None:
    """Raises MissingField if the file lacks the layout's fields, and DataError if it fills a later layout instead.

    Without the second check, an empty column `text` beside the chats would make all the chats empty texts.
    """
    later_layouts = DEFAULT_LAYOUTS[DEFAULT_LAYOUTS.index(layout) + 1 :]
    fields: dict[str, Field] = {}
    for candidate in (layout, *later_layouts):
        for name in candidate.values():
            fields[name] = Field(name, "", optional=name not in layout.values())
    rows = _sample_rows(file, list(fields.values()), requested, files)
    for row in itertools.islice(rows, _ROWS_SAMPLED_FOR_LAYOUT):
        if isinstance(row, Dropped):
            continue
        filled = {name for name, cells in zip(fields, row.values, strict=False) if _has_content(name, cells)}
        if filled.issuperset(layout.values()):
            continue
        for other_layout in later_layouts:
            if filled.issuperset(other_layout.values()):
                raise DataError(f"{file}, line {row.line}: {_unclear_layout(layout, other_layout)}")


def _sample_rows(
    file: UPath, fields: Sequence[Field], requested: Mapping[str, str], files: TableFiles
) -> Iterator[Row | Dropped]:
    """Reads the fields, and after them the user's, so that a CSV or TSV is sampled just as the job reads it."""
    if "user" not in requested:
        return files.read(file, fields)
    user = Field(requested["user"], "--user-field", is_id=True)
    has_user = files.has_header(file) and files.find_header(file, [[*fields, user]])
    # If it is missing, the job reports that, with the right remedy.
    return files.read(file, [*fields, user._replace(optional=not has_user)])


def _unclear_layout(chosen: Layout, other: Layout) -> str:
    """Returns the message for a row that has the `other` layout. Each layout's last field tells it from the rest."""
    chosen_purpose, chosen_name = list(chosen.items())[-1]
    other_purpose, other_name = list(other.items())[-1]
    return (
        f"this row could be read from {other_name!r} and others from {chosen_name!r}, so the layout is not clear. "
        f"Say what to read, with --{other_purpose}-field {other_name} or --{chosen_purpose}-field {chosen_name}."
    )


def _options_for(layout: Layout) -> str:
    return " ".join(f"--{purpose}-field {name}" for purpose, name in layout.items())


def _has_content(name: str, cells: CellValues) -> bool:
    """Returns whether any cell is filled. Digits in a column such as `messages` are a count, and no content."""
    may_be_count = name in _CHAT_FIELD_NAMES
    return any(value and not (may_be_count and isinstance(value, str) and value.isdecimal()) for value in cells)


def _holds_chats(rows: Iterator[Row | Dropped]) -> bool:
    """Returns whether the first field is a list of turns in any of the first rows."""
    rows = itertools.islice(rows, _ROWS_SAMPLED_FOR_FIELDS)
    return any(isinstance(row, Row) and any(map(_is_chat, row.values[0])) for row in rows)


def _is_chat(value: object) -> bool:
    try:
        return bool(read_turns(list_turns(value), Roles()))
    except (BadRow, BadFile):
        return False
