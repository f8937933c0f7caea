"""The `table` source: texts, chats or long documents in JSON lines, CSV, TSV or Parquet.

This module checks the options and builds the source. The classes in `readers` read the rows.
"""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from upath import UPath

from pipelines.dataset import EXAMPLE_UNIT, DataError
from pipelines.dataset.disclosures import CHATS_NOT_COVERED
from pipelines.dataset.paths import PathLike
from pipelines.formats.cells import CellReader
from pipelines.formats.containers.compression import COMPRESSED_FORMS
from pipelines.formats.delimited.tsv_quotes import LIKELIER_READING, quotes_option
from pipelines.formats.fields import Field
from pipelines.formats.inputs import find_files
from pipelines.formats.typed.xlsx import with_sheets_for_workbooks
from pipelines.sources.table.columns import has_row_per_turn, is_chat_layout, kept_fields, prompt_purposes, tool_fields
from pipelines.sources.table.conversations import SHARED_NOT_COVERED
from pipelines.sources.table.example_level import EXAMPLES_NOT_COVERED
from pipelines.sources.table.file_formats import TABLE_EXTENSIONS, TableFiles
from pipelines.sources.table.layout_detection import detect_fields, find_person_fields
from pipelines.sources.table.readers import DATE_PURPOSES, TableSource, TurnTableSource
from pipelines.sources.table.reply_chains import REPLIES_NOT_COVERED, ReplyTableSource
from pipelines.sources.table.speakers import Roles
from pipelines.sources.table.survey import allow_absent_fields, first_file_with, warn_of_unread_fields

_MIN_PIECE_CHARS = 20
_NO_USER_FIELD_REMEDY = (
    "Name one with --user-field. If the data has no users, --example-level protects each example alone."
)


def open_table(
    inputs: Sequence[PathLike],
    out: UPath,
    *,
    user_field: str | None = None,
    text_field: str | None = None,
    pair_field: str | None = None,
    messages_field: str | None = None,
    tools_field: str | None = None,
    documents_field: str | None = None,
    prompt_field: str | Sequence[str] = (),
    response_field: str | None = None,
    system_field: str | None = None,
    conversation_field: str | None = None,
    id_field: str | None = None,
    reply_field: str | None = None,
    role_field: str | None = None,
    order_field: str | None = None,
    date_field: str | None = None,
    url_field: str | None = None,
    label_field: str | None = None,
    keep_field: str | Sequence[str] = (),
    customer_role: str | Sequence[str] = (),
    agent_role: str | Sequence[str] = (),
    drop_shared: bool = False,
    date_order: str | None = None,
    date_format: str | None = None,
    piece_chars: int | None = None,
    public: bool = False,
    example_level: bool = False,
    unit: str | None = None,
    encoding: str = "utf-8",
    tsv_quotes: str | None = None,
    format: str | None = None,
    records_field: str | None = None,
) -> TableSource:
    """Returns the source for the table files among the inputs. The keywords are the flags of `prepare table`.

    Where they leave the layout open, the first file shows it, and every row of private data must agree.
    """
    if example_level:
        _check_example_level_options(user_field, unit, public, piece_chars)
    if piece_chars is not None and pair_field is not None:
        raise DataError("--piece-chars cuts documents, and a pair of texts stays whole. Leave it out.")
    if public and (user_field is not None or unit is not None):
        raise DataError("A --public corpus has no users. Leave out --public, or --user-field and --unit.")
    if not public and not example_level:
        user_field = "user" if user_field is None else user_field
        unit = _privacy_unit(unit, user_field)
    CellReader(encoding, date_order, date_format=date_format)  # checks all three
    quotes = quotes_option(tsv_quotes)
    table_files = TableFiles(encoding, tsv_quotes or (LIKELIER_READING if public else None), format, records_field)
    if piece_chars is not None and piece_chars < _MIN_PIECE_CHARS:
        raise DataError(f"--piece-chars is {piece_chars}. Set it to {_MIN_PIECE_CHARS} or more.")

    extensions = ", ".join(f".{extension}" for extension in TABLE_EXTENSIONS)
    description = f"files that end in {extensions}, {COMPRESSED_FORMS}, or else name their format with --format"
    files = find_files(inputs, out, table_files.is_table, description)
    if format in (None, "xlsx"):
        files = with_sheets_for_workbooks(files, has_users=user_field is not None)
    prompt_names = _as_list(prompt_field)
    names_by_purpose = {
        "text": text_field,
        "messages": messages_field,
        "tools": tools_field,
        "documents": documents_field,
        **prompt_purposes(prompt_names),
        "response": response_field,
        "system": system_field,
        "user": user_field,
        "conversation": conversation_field,
        "id": id_field,
        "reply": reply_field,
        "role": role_field,
        "order": order_field,
        "date": date_field,
        "url": url_field,
        "label": label_field,
        "pair": pair_field,
    }
    requested = {purpose: name for purpose, name in names_by_purpose.items() if name is not None}
    _check_each_names_one_field(requested)
    sample_file = first_file_with(user_field, files, table_files)
    fields, layout_check = detect_fields(sample_file, requested, table_files)
    if "user" in fields:
        fields["user"] = fields["user"]._replace(remedy=_NO_USER_FIELD_REMEDY)
    customer_roles = _as_list(customer_role)
    agent_roles = _as_list(agent_role)
    kept_names = _as_list(keep_field)

    options: dict[str, Any] = {
        **_field_options(fields, prompt_names),
        "keep_field": kept_names,
        "customer_role": customer_roles,
        "date_order": date_order,
        "piece_chars": piece_chars,
        "public": public,
        "unit": unit,
        "encoding": encoding,
        **quotes,
    }
    # These are stored only if set, so that a job without them equals one that was stored before they existed.
    later_options = {
        "example_level": example_level,
        "agent_role": agent_roles,
        "drop_shared": drop_shared,
        "date_format": date_format,
        "format": format,
        "records_field": records_field,
    }
    options |= {name: value for name, value in later_options.items() if value}
    _check_options_fit_layout(fields, options)

    fields = allow_absent_fields(files, fields, table_files)
    all_fields = fields | tool_fields(fields) | kept_fields(kept_names, fields)
    warn_of_unread_fields(sample_file, all_fields, table_files)
    return _source_class(fields, drop_shared)(
        fields=all_fields,
        layout_check=None if public else layout_check,
        table_files=table_files,
        date_order=date_order,
        date_format=date_format,
        roles=Roles(customer_roles, agent_roles),
        piece_chars=piece_chars,
        files=files,
        unit=EXAMPLE_UNIT if example_level else unit,
        not_covered=_not_covered(fields, public, example_level, drop_shared),
        person_fields=find_person_fields(sample_file, fields, table_files),
        options=options,
    )


def _source_class(fields: Mapping[str, Field], drop_shared: bool) -> Callable[..., TableSource]:
    if not has_row_per_turn(fields):
        return TableSource
    return functools.partial(ReplyTableSource if "reply" in fields else TurnTableSource, drop_shared=drop_shared)


def _field_options(fields: Mapping[str, Field], prompt_names: list[str]) -> dict[str, str | list[str]]:
    """Returns the keywords that name these fields. Only a prompt in several fields has a list of names."""
    keywords: dict[str, str | list[str]] = {
        field.option.removeprefix("--").replace("-", "_"): field.name for field in fields.values() if not field.optional
    }
    if len(prompt_names) > 1:
        keywords["prompt_field"] = prompt_names
    return keywords


def _check_each_names_one_field(requested: Mapping[str, object]) -> None:
    for purpose, name in requested.items():
        if not isinstance(name, str):
            raise DataError(f"{purpose}_field is {name!r}. Give the name of one field, as a string.")


def _check_example_level_options(
    user_field: str | None, privacy_unit: str | None, public: bool, piece_chars: int | None
) -> None:
    """Raises DataError if any of these options, none of which goes with --example-level, is set."""
    is_set_by_flag = {
        "--user-field": user_field is not None,
        "--unit": privacy_unit is not None,
        "--public": public,
        "--piece-chars": piece_chars is not None,
    }
    for flag, is_set in is_set_by_flag.items():
        if is_set:
            raise DataError(
                f"--example-level makes each record one protected example, so {flag} does not go with it. "
                "Leave one out."
            )


def _privacy_unit(unit_option: str | None, user_field: str) -> str:
    """Returns what one user is, in words: what --unit says, or else a value of the user field."""
    if unit_option is None:
        return f"value of the field {user_field!r}"
    if not unit_option.strip():
        raise DataError('--unit is empty. Say what one user is, as in --unit "customer account".')
    return unit_option.strip()


def _check_options_fit_layout(fields: Mapping[str, Field], options: Mapping[str, Any]) -> None:
    """Raises DataError for an option that does not apply to the chosen fields."""
    flags = {f"--{name.replace('_', '-')}" for name, value in options.items() if value}
    if "--piece-chars" in flags and is_chat_layout(fields):
        raise DataError("--piece-chars cuts documents, and a conversation stays whole. Leave it out.")
    for flag in ("--customer-role", "--agent-role"):
        if flag in flags and not is_chat_layout(fields):
            raise DataError(f"{flag} needs --conversation-field or --messages-field. Add one, or leave it out.")
    for flag in ("--date-order", "--date-format"):
        if flag in flags and DATE_PURPOSES.isdisjoint(fields):
            raise DataError(f"{flag} needs --date-field. Add it, or leave {flag} out.")
    if "--drop-shared" in flags and not (has_row_per_turn(fields) and "user" in fields):
        raise DataError("--drop-shared needs users, and --conversation-field or --reply-field. Leave it out.")


def _not_covered(fields: Mapping[str, Field], public: bool, example_level: bool, drop_shared: bool) -> tuple[str, ...]:
    """Returns what a release must disclose about whom the table's dataset does not protect."""
    if public:
        return ()
    sentences: list[str] = []
    if example_level:
        sentences += EXAMPLES_NOT_COVERED
    elif is_chat_layout(fields):
        sentences += CHATS_NOT_COVERED
    if "reply" in fields:
        sentences.append(REPLIES_NOT_COVERED)
    if drop_shared:
        sentences.append(SHARED_NOT_COVERED)
    return tuple(sentences)


def _as_list(values: object) -> list[str]:
    """Returns the values of an option that may be repeated, and so may be one or several. A role may be `True`."""
    several = values if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    return list(map(str, several))
