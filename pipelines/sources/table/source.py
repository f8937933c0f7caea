"""The `table` source: texts, chats or long documents in JSON lines, CSV, TSV or Parquet."""

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any, NamedTuple

from upath import UPath

from pipelines.dataset import EXAMPLE_UNIT, DataError
from pipelines.dataset.paths import PathLike
from pipelines.formats.cells import BadFile, BadRow, Cells, Values, agreed
from pipelines.formats.delimited import QUOTES_NOT_COVERED, cut_delimited, quoting_overruled, read_delimited
from pipelines.formats.fields import Field, MissingField, Row, is_unicode, name_key
from pipelines.formats.inputs import RecordRange, find_files, plain_name
from pipelines.formats.json_lines import cut_json_lines, read_json_lines
from pipelines.formats.parquet import cut_parquet, read_parquet
from pipelines.records.dates import ORDER_NOT_COVERED, depends_on, needs_order, order_shown
from pipelines.records.record import NO_OWNER, Dropped, Fragment, JoinedSource, Record, Source, malformed, record
from pipelines.sources.table.chats import AGENT, CHATS_NOT_COVERED, CUSTOMER, Roles, chat, read_turns
from pipelines.sources.table.columns import (
    CONTENT,
    KEPT,
    USUAL_CONTENT,
    choose_fields,
    kept_fields,
    with_notes,
    with_pair,
)
from pipelines.sources.table.conversations import Turn, assemble
from pipelines.sources.table.example_level import EXAMPLES_NOT_COVERED, WITHOUT_USERS, own_unit
from pipelines.sources.table.pieces import cut_into_pieces

_DATES_SAMPLED = 1000
_LAYOUTS_SAMPLED = 1000
_SHORTEST_PIECE = 20
_NO_USER_FIELD = "Name one with --user-field. If the data has no users, --example-level protects each example alone."
_NUMBER_OR_UUID = re.compile(r"-?\d+|[0-9a-f]{32}")


class _Format(NamedTuple):
    read: Callable[[UPath, Sequence[Field], str, RecordRange | None], Iterator[Row | Dropped]]
    cut: Callable[[UPath, Sequence[Field], str], list[RecordRange]]


_FORMATS = {
    **dict.fromkeys(["jsonl", "ndjson", "json"], _Format(read_json_lines, cut_json_lines)),
    **dict.fromkeys(["csv", "tsv"], _Format(read_delimited, cut_delimited)),
    "parquet": _Format(read_parquet, cut_parquet),
}


def _extension(file: UPath) -> str:
    return plain_name(file).rpartition(".")[2]


def _rows(
    file: UPath, fields: Iterable[Field], encoding: str, span: RecordRange | None = None
) -> Iterator[Row | Dropped]:
    return _FORMATS[_extension(file)].read(file, list(fields), encoding, span)


class Part(NamedTuple):
    file: UPath
    span: RecordRange | None
    date_order: str | None
    not_covered: tuple[str, ...]


@dataclass(frozen=True)
class Table(Source):
    """A row per record."""

    fields: Mapping[str, Field]  # by purpose
    encoding: str
    date_order: str | None
    roles: Roles
    piece_chars: int | None

    def unpack(self, part: UPath, scratch: UPath) -> list[Part]:
        spans = _FORMATS[_extension(part)].cut(part, list(self.fields.values()), self.encoding)
        order = self._date_order(part)
        inferred = () if self.unit is None else tuple(self._inferences(part, spans, order))
        if self.unit == EXAMPLE_UNIT:
            inferred = tuple(WITHOUT_USERS[sentence] for sentence in inferred)
        return [Part(part, span, order, inferred) for span in spans] or [Part(part, None, order, inferred)]

    def _inferences(self, file: UPath, spans: list[RecordRange], order: str | None) -> Iterator[str]:
        if order and not self.date_order and any(depends_on(order, text) for text in self._dates(file)):
            yield ORDER_NOT_COVERED
        is_delimited = _FORMATS[_extension(file)].read is read_delimited
        if is_delimited and quoting_overruled(file, list(self.fields.values()), self.encoding, spans):
            yield QUOTES_NOT_COVERED

    def read(self, part: Part | UPath) -> Iterator[Any]:
        file, span, order = part[:3] if isinstance(part, Part) else (part, None, self._date_order(part))
        cells, purposes, name = Cells(self.encoding, order), list(self.fields), str(file)
        for row in _rows(file, self.fields.values(), self.encoding, span):
            if isinstance(row, Dropped):
                yield row
                continue
            try:
                yield self._result(cells, dict(zip(purposes, row.values, strict=True)), name, row.line)
            except BadRow as error:
                yield malformed(row.line, str(error))
            except BadFile as error:
                raise DataError(f"{file}, line {row.line}: {error}") from None

    def _result(self, cells: Cells, row: dict[str, Values], file: str, line: int) -> Record | Dropped | Fragment:
        user = cells.id(self.fields["user"], row["user"]) if "user" in row else None
        if user is None and "user" in row:
            return Dropped(NO_OWNER)
        result = with_notes(self._content(cells, row, user), self._notes(cells, row))
        if "pair" in row:
            result = with_pair(result, cells.text(self.fields["pair"], row["pair"]))
        return own_unit(result) if self.unit == EXAMPLE_UNIT else result

    @functools.cached_property
    def _noted(self) -> list[tuple[str, Field]]:
        return [item for item in self.fields.items() if item[0] == "label" or item[0].startswith(KEPT)]

    def _notes(self, cells: Cells, row: dict[str, Values]) -> dict[str, str] | None:
        return {purpose: cells.label(field, row[purpose]) for purpose, field in self._noted} if self._noted else None

    def _content(self, cells: Cells, row: dict[str, Values], user: str | None) -> Record | Dropped:
        fields = self.fields
        date = cells.date(fields["date"], row["date"]) if "date" in row else None
        url = self._url(cells, row["url"]) if row["url"] else None
        if "text" in row:
            cut = functools.partial(cut_into_pieces, limit=self.piece_chars) if self.piece_chars else None
            return record(user, cells.text(fields["text"], row["text"]), date=date, url=url, cut=cut)
        if "messages" in row:
            user_key = fields["user"].key if "user" in row else None
            copies = [read_turns(value, self.roles, user_key, user) for value in row["messages"]]
            return chat(user, agreed(fields["messages"], copies) or [], date, url)
        prompt, response = (cells.text(fields[purpose], row[purpose]) for purpose in ("prompt", "response"))
        return chat(user, [(CUSTOMER, prompt), (AGENT, response)], date, url)

    def _url(self, cells: Cells, values: Values) -> str:
        if not self.fields["url"].optional:
            return cells.text(self.fields["url"], values)
        # Nobody asked for this field, so nothing in it may cost the row.
        return next((value.strip() for value in values if isinstance(value, str) and is_unicode(value)), "")

    def _date_order(self, file: UPath) -> str | None:
        """A file that holds 31/01/2024 has said how to read its 01/02/2024."""
        if self.date_order or not self.fields.keys() & {"date", "order"}:
            return self.date_order
        in_doubt = False
        for count, text in enumerate(self._dates(file)):
            if order := order_shown(text):
                return order
            in_doubt = in_doubt or needs_order(text)
            if count >= _DATES_SAMPLED and not in_doubt:
                break
        return None

    def _dates(self, file: UPath) -> Iterator[str]:
        wanted = [place for place, purpose in enumerate(self.fields) if purpose in ("date", "order")]
        rows = (row for row in _rows(file, self.fields.values(), self.encoding) if isinstance(row, Row))
        return (str(value) for row in rows for place in wanted for value in row.values[place] if value)


@dataclass(frozen=True)
class TurnTable(Table, JoinedSource):
    """A row per turn of a conversation."""

    def _result(self, cells: Cells, row: dict[str, Values], file: str, line: int) -> Fragment:
        fields = self.fields
        conversation, role, speaker = self._conversation(cells, row["conversation"]), "", None
        try:
            role = cells.text(fields["role"], row["role"])
            speaker = cells.id(fields["user"], row["user"]) if "user" in row else None
            turn = (  # a plain tuple, which pickles faster than a Turn
                file,
                line,
                conversation,
                cells.position(fields["order"], row["order"]),
                role,
                speaker,
                cells.text(fields["text"], row["text"]).rstrip("\0"),
                cells.date(fields["date"], row["date"]) if "date" in row else None,
                self._notes(cells, row),
                "",
            )
        except BadRow as error:
            turn = (file, line, conversation, 0, role, speaker, "", None, None, str(error))
        return Fragment(conversation, turn)

    def _conversation(self, cells: Cells, values: Values) -> str:
        """Joining two conversations can give away text, so only numbers and UUIDs have several spellings."""
        field = self.fields["conversation"]
        if not (name := cells.id(field, values)):
            raise BadRow(f"{field.name!r} names no conversation")
        return name if _NUMBER_OR_UUID.fullmatch(name) else cells.text(field, values)

    def join(self, values: Iterable[Any], excluded: Set[bytes]) -> Iterator[Record | Dropped]:
        results = assemble(map(Turn._make, values), self.roles, "user" not in self.fields, excluded)
        return map(own_unit, results) if self.unit == EXAMPLE_UNIT else results


def open_table(
    inputs: Sequence[PathLike],
    out: UPath,
    *,
    user_field: str | None = None,
    text_field: str | None = None,
    pair_field: str | None = None,
    messages_field: str | None = None,
    prompt_field: str | None = None,
    response_field: str | None = None,
    conversation_field: str | None = None,
    role_field: str | None = None,
    order_field: str | None = None,
    date_field: str | None = None,
    url_field: str | None = None,
    label_field: str | None = None,
    keep_field: str | Sequence[str] = (),
    customer_role: str | Sequence[str] = (),
    date_order: str | None = None,
    piece_chars: int | None = None,
    public: bool = False,
    example_level: bool = False,
    unit: str | None = None,
    encoding: str = "utf-8",
) -> Table:
    others = {"--user-field": user_field, "--unit": unit, "--public": public or None, "--piece-chars": piece_chars}
    if example_level and (flag := next((flag for flag, value in others.items() if value is not None), None)):
        raise DataError(
            f"--example-level makes each record one protected example, so {flag} does not go with it. Leave one out."
        )
    if piece_chars is not None and pair_field is not None:
        raise DataError("--piece-chars cuts documents, and a pair of texts stays whole. Leave it out.")
    if public and (user_field is not None or unit is not None):
        raise DataError("A --public corpus has no users. Leave out --public, or --user-field and --unit.")
    if not public and not example_level:
        user_field = "user" if user_field is None else user_field
        unit = f"value of the field {user_field!r}" if unit is None else unit.strip()
        if not unit:
            raise DataError('--unit is empty. Say what one user is, as in --unit "customer account".')
    cells = Cells(encoding, date_order)
    if piece_chars is not None and piece_chars < _SHORTEST_PIECE:
        raise DataError(f"--piece-chars is {piece_chars}. Set it to {_SHORTEST_PIECE} or more.")
    description = f"files that end in {', '.join('.' + name for name in _FORMATS)}, plain or with .gz added"
    files = find_files(inputs, out, lambda file: _extension(file) in _FORMATS, description)

    names = {"text": text_field, "messages": messages_field, "prompt": prompt_field, "response": response_field}
    names |= {"user": user_field, "conversation": conversation_field, "role": role_field, "order": order_field}
    names |= {"date": date_field, "url": url_field, "label": label_field, "pair": pair_field}
    fields = _find_fields(files[0], {purpose: name for purpose, name in names.items() if name is not None}, encoding)
    if "user" in fields:
        fields["user"] = fields["user"]._replace(remedy=_NO_USER_FIELD)
    is_chat = "text" not in fields or "conversation" in fields
    customer_roles, keep = ([given] if isinstance(given, str) else list(given) for given in (customer_role, keep_field))
    if is_chat and piece_chars:
        raise DataError("--piece-chars cuts documents, and a conversation stays whole. Leave it out.")
    if customer_roles and not fields.keys() & {"conversation", "messages"}:
        raise DataError("--customer-role needs --conversation-field or --messages-field. Add one, or leave it out.")
    if date_order and not fields.keys() & {"date", "order"}:
        raise DataError("--date-order needs --date-field. Add it, or leave --date-order out.")

    options: dict[str, Any] = {
        f"{purpose}_field": field.name for purpose, field in fields.items() if not field.optional
    }
    options["keep_field"] = keep
    options |= {"customer_role": customer_roles, "date_order": date_order, "piece_chars": piece_chars}
    options |= {"public": public, "unit": unit, "encoding": encoding}
    not_covered: tuple[str, ...] = CHATS_NOT_COVERED if is_chat and not public else ()
    if example_level:
        options["example_level"] = True
        unit, not_covered = EXAMPLE_UNIT, EXAMPLES_NOT_COVERED
    return (TurnTable if "conversation" in fields else Table)(
        fields | kept_fields(keep, fields),
        cells.encoding,
        cells.date_order,
        Roles(customer_roles),
        piece_chars,
        files=files,
        unit=unit,
        not_covered=not_covered,
        options=options,
    )


def _find_fields(file: UPath, given: dict[str, str], encoding: str) -> dict[str, Field]:
    """Where the options leave the layout open, the first file settles it."""
    if name_key(given.get("text", "")) in ("messages", "conversations") and given.keys() & CONTENT == {"text"}:
        as_chat = {"messages" if purpose == "text" else purpose: name for purpose, name in given.items()}
        return choose_fields(as_chat if _holds_chats(file, given["text"], encoding) else given)
    if given.keys() & CONTENT:
        return choose_fields(given)
    for content in USUAL_CONTENT:
        with contextlib.suppress(MissingField):
            _refuse_mixed_layouts(file, content, encoding)
            return choose_fields(given | content)
    return choose_fields(given | USUAL_CONTENT[0])


def _refuse_mixed_layouts(file: UPath, chosen: Mapping[str, str], encoding: str) -> None:
    """One row with `text` among chats must not decide that all the chats are empty.

    Raises MissingField if the file lacks the `chosen` layout.
    """
    later = USUAL_CONTENT[USUAL_CONTENT.index(chosen) + 1 :]
    names = list(dict.fromkeys(name for content in (chosen, *later) for name in content.values()))
    fields = [Field(name, "", optional=name not in chosen.values()) for name in names]
    for row in itertools.islice(_rows(file, fields, encoding), _LAYOUTS_SAMPLED):
        if isinstance(row, Dropped):
            continue
        filled = {name for name, values in zip(names, row.values, strict=True) if any(map(_is_content, values))}
        lacking = next((purpose for purpose, name in chosen.items() if name not in filled), None)
        if lacking and (other := next((content for content in later if filled >= set(content.values())), None)):
            purpose, name = list(other.items())[-1]
            raise DataError(
                f"{file}, line {row.line}: this row has {name!r} in place of {chosen[lacking]!r}, so the layout is "
                f"not clear. Say what to read, with --{purpose}-field {name} or --{lacking}-field {chosen[lacking]}."
            )


def _is_content(value: object) -> bool:
    """A column `messages` may also be a count."""
    return bool(value) and not (isinstance(value, str) and value.isdecimal())


def _holds_chats(file: UPath, name: str, encoding: str) -> bool:
    for row in itertools.islice(_rows(file, [Field(name, "--text-field")], encoding), 100):
        with contextlib.suppress(BadRow, BadFile):
            if isinstance(row, Row) and any(read_turns(value, Roles(), None) for value in row.values[0]):
                return True
    return False
