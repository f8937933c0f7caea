"""The `table` source: texts, chats or long documents in JSON lines, CSV, TSV or Parquet.

This module checks the options and builds the source. The classes in `readers` read the rows.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from upath import UPath

from pipelines.dataset import EXAMPLE_UNIT, DataError
from pipelines.dataset.paths import PathLike
from pipelines.formats.cells import CellReader
from pipelines.formats.delimited.tsv_quotes import LIKELIER_READING, quotes_option
from pipelines.formats.fields import Field
from pipelines.formats.inputs import find_files
from pipelines.sources.table.chats import CHATS_NOT_COVERED, Roles
from pipelines.sources.table.columns import kept_fields, tool_fields
from pipelines.sources.table.example_level import EXAMPLES_NOT_COVERED
from pipelines.sources.table.file_formats import TABLE_EXTENSIONS, TableFiles, is_table_file
from pipelines.sources.table.layout_detection import detect_fields, find_person_fields
from pipelines.sources.table.readers import DATE_PURPOSES, TableSource, TurnTableSource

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
    tsv_quotes: str | None = None,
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
    CellReader(encoding, date_order)  # checks both
    quotes = quotes_option(tsv_quotes)
    table_files = TableFiles(encoding, tsv_quotes or (LIKELIER_READING if public else None))
    if piece_chars is not None and piece_chars < _MIN_PIECE_CHARS:
        raise DataError(f"--piece-chars is {piece_chars}. Set it to {_MIN_PIECE_CHARS} or more.")

    extensions = ", ".join(f".{extension}" for extension in TABLE_EXTENSIONS)
    files = find_files(inputs, out, is_table_file, f"files that end in {extensions}, plain or with .gz added")
    names_by_purpose = {
        "text": text_field,
        "messages": messages_field,
        "tools": tools_field,
        "documents": documents_field,
        "prompt": prompt_field,
        "response": response_field,
        "user": user_field,
        "conversation": conversation_field,
        "role": role_field,
        "order": order_field,
        "date": date_field,
        "url": url_field,
        "label": label_field,
        "pair": pair_field,
    }
    requested = {purpose: name for purpose, name in names_by_purpose.items() if name is not None}
    fields, layout_check = detect_fields(files[0], requested, table_files)
    if "user" in fields:
        fields["user"] = fields["user"]._replace(remedy=_NO_USER_FIELD_REMEDY)
    customer_roles = _as_list(customer_role)
    kept_names = _as_list(keep_field)
    _check_options_fit_layout(fields, piece_chars, customer_roles, date_order)

    options: dict[str, Any] = {
        **{f"{purpose}_field": field.name for purpose, field in fields.items() if not field.optional},
        "keep_field": kept_names,
        "customer_role": customer_roles,
        "date_order": date_order,
        "piece_chars": piece_chars,
        "public": public,
        "unit": unit,
        "encoding": encoding,
        **quotes,
    }
    if example_level:
        options["example_level"] = True
    source_class = TurnTableSource if "conversation" in fields else TableSource
    return source_class(
        fields=fields | tool_fields(fields) | kept_fields(kept_names, fields),
        layout_check=None if public else layout_check,
        table_files=table_files,
        date_order=date_order,
        roles=Roles(customer_roles),
        piece_chars=piece_chars,
        files=files,
        unit=EXAMPLE_UNIT if example_level else unit,
        not_covered=_not_covered(fields, public, example_level),
        person_fields=find_person_fields(files[0], fields, encoding),
        options=options,
    )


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


def _check_options_fit_layout(
    fields: Mapping[str, Field], piece_chars: int | None, customer_roles: Sequence[str], date_order: str | None
) -> None:
    """Raises DataError for an option that does not apply to the chosen fields."""
    if piece_chars and _is_chat_layout(fields):
        raise DataError("--piece-chars cuts documents, and a conversation stays whole. Leave it out.")
    if customer_roles and "conversation" not in fields and "messages" not in fields:
        raise DataError("--customer-role needs --conversation-field or --messages-field. Add one, or leave it out.")
    if date_order and DATE_PURPOSES.isdisjoint(fields):
        raise DataError("--date-order needs --date-field. Add it, or leave --date-order out.")


def _not_covered(fields: Mapping[str, Field], public: bool, example_level: bool) -> tuple[str, ...]:
    """Returns what a release must disclose about whom the table's dataset does not protect."""
    if example_level:
        return EXAMPLES_NOT_COVERED
    if _is_chat_layout(fields) and not public:
        return CHATS_NOT_COVERED
    return ()


def _is_chat_layout(fields: Mapping[str, Field]) -> bool:
    return "text" not in fields or "conversation" in fields


def _as_list(values: str | Sequence[str]) -> list[str]:
    """Returns the values of an option that may be repeated, and so may be one string or several."""
    return [values] if isinstance(values, str) else list(values)
