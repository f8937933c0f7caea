"""Turns the rows of a table into records, once the purpose of each field is settled."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NamedTuple

from upath import UPath

from pipelines.dataset import EXAMPLE_UNIT, DataError, Message
from pipelines.formats.cells import BadFile, BadRow, CellReader, CellValues, agreed_value
from pipelines.formats.fields import Field, Row, is_unicode
from pipelines.formats.inputs import RecordRange
from pipelines.records.dates import infer_date_order
from pipelines.records.record import (
    MAX_RECORD_SIZE,
    NO_OWNER,
    Dropped,
    Fragment,
    JoinedSource,
    Record,
    Source,
    make_record,
    malformed,
)
from pipelines.sources.table.chats import (
    chat_record,
    content_text,
    conversation_too_large,
    holds_turns,
    is_text_in_parts,
    list_turns,
    read_turns,
)
from pipelines.sources.table.columns import KEPT_PREFIX, PROMPT_PREFIX, TOOLS_PREFIX, with_metadata, with_pair
from pipelines.sources.table.conversations import Turn, assemble_conversations
from pipelines.sources.table.example_level import with_example_as_user
from pipelines.sources.table.file_formats import TableFiles
from pipelines.sources.table.layout_detection import LayoutCheck
from pipelines.sources.table.pieces import cut_into_pieces
from pipelines.sources.table.speakers import AGENT, CUSTOMER, GroupChat, Roles
from pipelines.sources.table.tool_use import (
    Fields,
    cells_with_definitions,
    holds_objects,
    read_definitions,
    read_documents,
)

DATE_PURPOSES = frozenset({"date", "order"})  # of the fields that may hold a date

_NUMBER_OR_UUID = re.compile(r"-?\d+|[0-9a-f]{32}")  # as they look once normalised


class TablePart(NamedTuple):
    """A part of the input: a range of one file's rows, or all of them if `span` is None."""

    file: UPath
    span: RecordRange | None
    inferred_date_order: str | None  # as a date anywhere in the file proves it


@dataclass(frozen=True)
class TableSource(Source):
    """Reads a table in which each row is one record: a text, a list of turns, or a prompt with its response."""

    fields: Mapping[str, Field]  # by purpose
    layout_check: LayoutCheck | None  # None if the options name the layout, or there are no users to keep apart
    table_files: TableFiles
    date_order: str | None  # as --date-order gives it
    date_format: str | None  # as --date-format gives it
    roles: Roles
    piece_chars: int | None  # if set, texts are cut into examples of at most this many characters

    def unpack(self, part: UPath, scratch: UPath) -> list[TablePart]:
        """Returns the file as ranges of rows, each with what had to be settled from the file as a whole."""
        if self.layout_check:
            self.layout_check.check_header(part, self.table_files)
        spans = self.table_files.cut(part, self.fields.values())
        date_order = self._infer_date_order(part)
        return [TablePart(part, span, date_order) for span in spans] or [TablePart(part, None, date_order)]

    def read(self, part: TablePart | UPath) -> Iterator[Any]:
        """Yields a result for each row. It also takes a whole file that was not unpacked, as `check` gives it."""
        if not isinstance(part, TablePart):
            part = TablePart(part, None, self._infer_date_order(part))
        return self._read_rows(part, self._convert_row)

    def _read_rows(
        self, part: TablePart, convert: Callable[[CellReader, Mapping[str, CellValues], str, int], Any]
    ) -> Iterator[Any]:
        """Yields what `convert` makes of each row, or a `Dropped` for one that is malformed."""
        encoding = self.table_files.encoding
        cells = CellReader(
            encoding, self.date_order, part.inferred_date_order, self.date_format, offers_date_format=True
        )
        purposes = list(self.fields)
        date_purposes = [purpose for purpose in purposes if purpose in DATE_PURPOSES]
        fields_to_read = [*self.fields.values(), *(self.layout_check.fields if self.layout_check else ())]
        file_name = str(part.file)
        for row in self.table_files.read(part.file, fields_to_read, part.span):
            if isinstance(row, Dropped):
                yield row
                continue
            try:
                values_by_purpose = dict(zip(purposes, row.values, strict=False))
                if self.layout_check:
                    self.layout_check.check(row.values[len(purposes) :])
                for purpose in date_purposes:
                    cells.check_inferred_order(values_by_purpose[purpose])
                yield convert(cells, values_by_purpose, file_name, row.line)
            except BadRow as error:
                yield malformed(row.line, str(error))
            except BadFile as error:
                raise DataError(f"{part.file}, line {row.line}: {error}") from None

    def _convert_row(
        self, cells: CellReader, row: Mapping[str, CellValues], file: str, line: int
    ) -> Record | Dropped | Fragment:
        """Returns the row's record, or why it is dropped. `row` holds its cells by purpose."""
        user = None
        if "user" in row:
            user = cells.id(self.fields["user"], row["user"])
            if user is None:
                return Dropped(NO_OWNER)
        result = self._read_content(cells, row, user)
        result = with_metadata(result, self._read_metadata(cells, row))
        if "pair" in row:
            result = with_pair(result, cells.text(self.fields["pair"], row["pair"]))
        return with_example_as_user(result) if self.unit == EXAMPLE_UNIT else result

    @functools.cached_property
    def _metadata_fields(self) -> list[tuple[str, Field]]:
        """The label and the kept fields, each with its purpose."""
        return [
            (purpose, field)
            for purpose, field in self.fields.items()
            if purpose == "label" or purpose.startswith(KEPT_PREFIX)
        ]

    def _read_metadata(self, cells: CellReader, row: Mapping[str, CellValues]) -> dict[str, str] | None:
        """Returns the values of the label and the kept fields by purpose, or None if the options name none."""
        if not self._metadata_fields:
            return None
        return {purpose: cells.label(field, row[purpose]) for purpose, field in self._metadata_fields}

    def _read_content(self, cells: CellReader, row: Mapping[str, CellValues], user: str | None) -> Record | Dropped:
        """Returns a record of the row's text or chat, with its date and URL."""
        fields = self.fields
        date = cells.date(fields["date"], row["date"]) if "date" in row else None
        url = self._read_url(cells, row["url"]) if row["url"] else None
        if "text" in row:
            cut = functools.partial(cut_into_pieces, max_chars=self.piece_chars) if self.piece_chars else None
            return make_record(user, self._read_text(cells, row), date=date, url=url, cut=cut)
        system = self._read_system(cells, row)
        if "messages" in row:
            # Several columns may have the field's name, and they must then agree.
            by_column = [self._read_turns(list_turns(value), user) for value in row["messages"]]
            messages = agreed_value(fields["messages"], by_column) or []
        else:
            turns = self._read_prompt_and_response(cells, row)
            messages = [turn for turn in turns if isinstance(turn, Message)]
            if len(messages) < len(turns):
                messages = self._read_turns(turns, user)
            elif "tools" not in row and "documents" not in row:
                # Beside plain texts, a field `tools` that no option names may be about anything.
                return chat_record(user, messages, date, url, system)
        return self._with_tools_and_documents(chat_record(user, messages, date, url, system), row)

    def _read_text(self, cells: CellReader, row: Mapping[str, CellValues]) -> str:
        """Returns the text of --text-field, which may come in parts as a turn's content does."""
        values = [content_text(value) if is_text_in_parts(value) else value for value in row["text"]]
        return cells.text(self.fields["text"], values)

    @functools.cached_property
    def _prompt_and_response_purposes(self) -> list[str]:
        return ["prompt", *(purpose for purpose in self.fields if purpose.startswith(PROMPT_PREFIX)), "response"]

    def _read_prompt_and_response(self, cells: CellReader, row: Mapping[str, CellValues]) -> list[Fields | Message]:
        """Returns their turns. Each field is a text or a list of turns, and the prompt's texts make one turn."""
        turns: list[Fields | Message] = []
        for purpose in self._prompt_and_response_purposes:
            field, values = self.fields[purpose], row[purpose]
            if any(holds_turns(value, self.roles) for value in values):
                turns += agreed_value(field, list(map(list_turns, values))) or []
                continue
            text = cells.text(field, values)
            if purpose == "response":
                turns.append(Message(AGENT, text))
            elif turns and isinstance(earlier := turns[-1], Message):
                turns[-1] = Message(CUSTOMER, "\n\n".join(filter(None, [earlier.content, text])))
            else:
                turns.append(Message(CUSTOMER, text))
        return turns

    def _read_turns(self, turns: Sequence[Fields | Message], user: str | None) -> list[Message]:
        try:
            return read_turns(turns, self.roles, self.fields["user"].key if user else None, user)
        except GroupChat:
            field = self.fields["messages" if "messages" in self.fields else "prompt"]
            name = ".".join(filter(None, [self.table_files.records_field, field.name]))
            raise BadFile(
                f"the turns in {field.name!r} have several unknown speakers, so they are not one user's. For a group "
                f"chat, pass --records-field {name}, and name the field with each message's author in --user-field. "
                "For a customer's chat, name the roles with --customer-role and --agent-role."
            ) from None

    def _read_system(self, cells: CellReader, row: Mapping[str, CellValues]) -> str:
        """Returns the text of --system-field, which may come in parts as a turn's content does, or "" if none."""
        if "system" not in row:
            return ""
        values = [content_text(value) if isinstance(value, list) else value for value in row["system"]]
        return cells.text(self.fields["system"], values)

    def _with_tools_and_documents(self, result: Record | Dropped, row: Mapping[str, CellValues]) -> Record | Dropped:
        if isinstance(result, Dropped):
            return result
        tools: list[dict[str, Any]] = []
        documents: list[dict[str, Any]] = []
        for purpose, values in row.items():
            field = self.fields[purpose]
            if purpose == "documents":
                documents += agreed_value(field, list(map(read_documents, values))) or []
            elif purpose == "tools" or purpose.startswith(TOOLS_PREFIX):
                cells = cells_with_definitions(field, values, result.messages or ())
                tools += agreed_value(field, list(map(read_definitions, cells))) or []
        if not tools and not documents:
            return result
        if len(result.text) + len(str([tools, documents])) > MAX_RECORD_SIZE:
            raise conversation_too_large()
        return result._replace(tools=tuple(tools) or None, documents=tuple(documents) or None)

    def _read_url(self, cells: CellReader, values: CellValues) -> str:
        if not self.fields["url"].optional:
            return cells.text(self.fields["url"], values)
        # No option named this field, so a bad value in it is passed over and does not make the row malformed.
        return next((value.strip() for value in values if isinstance(value, str) and is_unicode(value)), "")

    def _infer_date_order(self, file: UPath) -> str | None:
        """Returns whether the file's own dates put the day or the month first, unless an option has said."""
        if self.date_order or self.date_format or DATE_PURPOSES.isdisjoint(self.fields):
            return None
        return infer_date_order(self._read_dates(file))

    def _read_dates(self, file: UPath) -> Iterator[str]:
        """Yields each cell of the file's date and order fields that is not empty, as it is written."""
        date_indices = [index for index, purpose in enumerate(self.fields) if purpose in DATE_PURPOSES]
        for row in self.table_files.read(file, self.fields.values()):
            if not isinstance(row, Row):
                continue
            for index in date_indices:
                for value in row.values[index]:
                    if value:
                        yield str(value)


@dataclass(frozen=True)
class TurnTableSource(TableSource, JoinedSource):
    """Reads a table in which each row is one turn. The turns of a conversation may lie in any rows of any files."""

    drop_shared: bool = False  # whether to drop a conversation that several customers share, and not stop the job

    def _convert_row(self, cells: CellReader, row: Mapping[str, CellValues], file: str, line: int) -> Fragment:
        """Returns the row as a fragment of its conversation, whose value has the fields of a `Turn`.

        A malformed row becomes a fragment too if it names its conversation, since it may show who took part.
        """
        fields = self.fields
        self._refuse_tool_use(row)
        conversation = self._read_conversation(cells, row)
        role = ""
        speaker = None
        try:
            # A flag such as `inbound` may say who speaks, and JSON and Parquet hold that as a boolean.
            role = cells.text(fields["role"], [str(cell) if isinstance(cell, bool) else cell for cell in row["role"]])
            speaker = cells.id(fields["user"], row["user"]) if "user" in row else None
            position = self._read_position(cells, row["order"])
            text = self._read_text(cells, row).rstrip("\0")
            date = cells.date(fields["date"], row["date"]) if "date" in row else None
            metadata = self._read_metadata(cells, row)
            if "system" in row:
                metadata = {**(metadata or {}), "system": self._read_system(cells, row)}
            problem = ""
        except BadRow as error:
            position = 0
            text = ""
            date = None
            metadata = None
            problem = str(error)
        # A plain tuple pickles faster than a Turn.
        turn = (file, line, conversation, position, 0, role, speaker, text, date, metadata, problem)
        return Fragment(conversation, turn)

    def _read_position(self, cells: CellReader, values: CellValues) -> int | Decimal:
        """Returns a turn's number or time. Under --date-format, a time such as 24022015 is not taken for a number."""
        order = self.fields["order"]
        if self.date_format and self.fields.get("date", order).key == order.key:
            return cells.time(order, values)
        return cells.position(order, values)

    def _refuse_tool_use(self, row: Mapping[str, CellValues]) -> None:
        for purpose, values in row.items():
            if values and purpose.startswith(TOOLS_PREFIX) and any(map(holds_objects, values)):
                raise BadFile(
                    f"{self.fields[purpose].name!r} holds tool calls or definitions, which are not read from a row per "
                    "turn. Give each conversation one row, with a list of turns, or remove the field."
                )

    def _read_conversation(self, cells: CellReader, row: Mapping[str, CellValues]) -> str:
        conversation = self._read_exact_id(cells, "conversation", row)
        if conversation is None:
            raise BadRow(f"{self.fields['conversation'].name!r} names no conversation")
        return conversation

    def _read_exact_id(self, cells: CellReader, purpose: str, row: Mapping[str, CellValues]) -> str | None:
        """Returns a conversation's or a message's id: normalised if it is a number or a UUID, and else as written.

        It is stricter than a user id, because taking two conversations for one could give a user someone else's text.
        """
        field, values = self.fields[purpose], row[purpose]
        normalised = cells.id(field, values)
        if not normalised:
            return None
        return normalised if _NUMBER_OR_UUID.fullmatch(normalised) else cells.text(field, values)

    def join(self, values: Iterable[Any], excluded: Set[bytes]) -> Iterator[Record | Dropped]:
        """Yields the conversations that these turns make up, and the rows that are dropped."""
        turns = map(Turn._make, values)
        results = assemble_conversations(turns, self.roles, "user" in self.fields, excluded, self.drop_shared)
        return map(with_example_as_user, results) if self.unit == EXAMPLE_UNIT else results
