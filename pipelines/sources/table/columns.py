"""Which of a table's fields hold what, and which combinations make sense.

A field's *purpose* is what it is read for, such as "user" or "text". The flag `--<purpose>-field` names the field.
A *layout* is how a table holds its content: as a text, a list of turns, a prompt with a response, or a row per turn.
"""

from collections.abc import Container, Mapping, Sequence

from pipelines.dataset import DataError
from pipelines.dataset.example import PAIR_FIELD
from pipelines.formats.fields import Field, name_key
from pipelines.records.record import Dropped, Record, clean_text

KEPT_PREFIX = "keep:"  # followed by a field's name, the purpose of a field that is stored as it is
TOOLS_PREFIX = "tools:"  # followed by its name, the purpose of one of the `tool_fields`
PROMPT_PREFIX = "prompt:"  # followed by a number, the purpose of a prompt's field other than its first
# What to read when no option names the content: the first of these that the input has. Each maps purposes to names.
DEFAULT_LAYOUTS = (
    {"text": "text"},
    {"messages": "messages"},
    {"messages": "conversations"},
    {"prompt": "prompt", "response": "response"},
    {"prompt": "prompt", "response": "completion"},
)
CONTENT_PURPOSES = frozenset({"text", "messages", "prompt", "response", "conversation", "reply"})

_TURN_LAYOUTS = ("conversation", "reply")  # a row per turn names its conversation, or the row that it replies to
_PURPOSES_BY_LAYOUT = ((*_TURN_LAYOUTS, "text"), ("messages",), ("prompt", "response"))
# These need a field to themselves. The others may share one: a time may both date and order a turn, and an id may
# name both a user and their one conversation or page.
_EXCLUSIVE_PURPOSES = frozenset(
    {"text", "messages", "prompt", "response", "system", "role", "reply", "pair", "tools", "documents"}
)
_ID_PURPOSES = frozenset({"user", "conversation", "id", "reply"})
_SIMPLE_PURPOSES = frozenset({"date", "label", "order", "role"})


def _flag(purpose: str) -> str:
    return f"--{_without_suffix(purpose)}-field"


def _without_suffix(purpose: str) -> str:
    return purpose.partition(":")[0]


def has_row_per_turn(purposes: Container[str]) -> bool:
    """Returns whether fields for these purposes make each row one turn of a conversation."""
    return any(layout in purposes for layout in _TURN_LAYOUTS)


def is_chat_layout(purposes: Container[str]) -> bool:
    """Returns whether fields for these purposes hold chats, in any of their layouts."""
    return "text" not in purposes or has_row_per_turn(purposes)


def prompt_purposes(names: Sequence[str]) -> dict[str, str]:
    """Returns the names of the fields that make up a prompt, by purpose and in their order."""
    return {f"{PROMPT_PREFIX}{number}" if number else "prompt": name for number, name in enumerate(names)}


def choose_fields(requested: Mapping[str, str]) -> dict[str, Field]:
    """Returns the field for each purpose: those that are `requested` by name, and the defaults of their layout.

    `requested` must have one of the `CONTENT_PURPOSES`. Raises DataError if the names do not go together.
    """
    layout = _requested_layout(requested)
    names = _default_names(layout, requested) | dict(requested)
    if "pair" in names and is_chat_layout(names):
        raise DataError("--pair-field is the second of two texts, and does not go with a chat. Leave it out.")
    for purpose in ("tools", "documents"):
        if purpose in names and "text" in names:
            raise DataError(f"{_flag(purpose)} goes with a list of turns. Name that with --messages-field.")
    if "system" in names and not is_chat_layout(names):
        raise DataError("--system-field goes with a chat. Name that with --messages-field or --prompt-field.")
    _check_names(names)
    fields = {}
    for purpose, name in names.items():
        is_default_url = purpose == "url" and "url" not in requested  # stored only where a file has it
        fields[purpose] = Field(
            name,
            _flag(purpose),
            optional=is_default_url,
            is_id=purpose in _ID_PURPOSES,
            is_simple=purpose in _SIMPLE_PURPOSES,
        )
    return fields


def _requested_layout(requested: Mapping[str, str]) -> str:
    """Returns the first requested purpose of the one layout that is asked for. Raises DataError if there are two."""
    layouts = []
    for purposes in _PURPOSES_BY_LAYOUT:
        present = [purpose for purpose in purposes if purpose in requested]
        if present:
            layouts.append(present[0])
    if len(layouts) > 1:
        raise DataError(f"{_flag(layouts[0])} and {_flag(layouts[1])} describe different layouts. Leave one out.")
    return layouts[0]


def _default_names(layout: str, requested: Mapping[str, str]) -> dict[str, str]:
    """Returns the layout's default field names by purpose. Raises DataError for a purpose that it has no use for."""
    if "conversation" in requested and "reply" in requested:
        raise DataError("--conversation-field and --reply-field each say what a conversation is. Leave one out.")
    if "id" in requested and "reply" not in requested:
        raise DataError("--id-field goes with --reply-field. Add that, or name the owner's id with --user-field.")
    if layout in _TURN_LAYOUTS:
        if "url" in requested:
            raise DataError("--url-field does not apply to a row per turn. Leave it out.")
        own_id = {"id": "id"} if layout == "reply" else {}
        return {"text": "text", "role": "role", "order": requested.get("date", "order"), **own_id}
    for purpose in ("role", "order"):
        if purpose in requested:
            raise DataError(f"{_flag(purpose)} is for a row per turn. Add --conversation-field or --reply-field.")
    if layout in ("prompt", "response"):
        return {"prompt": "prompt", "response": "response", "url": "url"}
    return {"url": "url"}


def _check_names(names: Mapping[str, str]) -> None:
    """Raises DataError if a name is empty, or if two purposes that cannot share a field name the same one."""
    first_purpose_by_key: dict[str, str] = {}
    for purpose, name in names.items():
        key = name_key(name)
        if not key:
            raise DataError(f"{_flag(purpose)} is empty. The field options need the name of a field.")
        earlier = first_purpose_by_key.setdefault(key, purpose)
        if earlier in (purpose, "url"):  # the URL is there by default, and must not block a later use of its field
            continue
        if not _EXCLUSIVE_PURPOSES.isdisjoint(map(_without_suffix, (earlier, purpose))):
            raise DataError(f"{_flag(earlier)} and {_flag(purpose)} name the same field. Name two different ones.")


def tool_fields(fields: Mapping[str, Field]) -> dict[str, Field]:
    """Returns the fields, by purpose, in which a chat's row may hold tool use although no option names them."""
    if has_row_per_turn(fields):
        names = ["tool_calls", "function_call", "tools", "functions"]
    else:
        names = ["tools", "functions"] if is_chat_layout(fields) and "tools" not in fields else []
    taken_keys = {field.key for field in fields.values()}
    return {TOOLS_PREFIX + name: Field(name, "", optional=True) for name in names if name_key(name) not in taken_keys}


def kept_fields(names: Sequence[str], fields: Mapping[str, Field]) -> dict[str, Field]:
    """Returns the fields that --keep-field names, by purpose. `fields` holds all the others.

    These and the label are stored as they are, so it raises DataError if any of them is the user's id.
    """
    kept = {KEPT_PREFIX + name: Field(name, "--keep-field") for name in sorted(set(names))}
    if "pair" in fields and PAIR_FIELD in names:
        raise DataError(f"--pair-field is stored as {PAIR_FIELD!r}. Leave out --keep-field {PAIR_FIELD}.")
    stored_fields = list(kept.values())
    if "label" in fields:
        stored_fields.append(fields["label"])
    for field in stored_fields:
        if not field.key:
            raise DataError(f"{field.option} is empty. The field options need the name of a field.")
        if "user" in fields and field.key == fields["user"].key:
            raise DataError(f"{field.option} names the user's id, which is stored only as a hash. Leave it out.")
    return kept


def with_metadata(result: Record | Dropped, metadata: Mapping[str, str] | None) -> Record | Dropped:
    """Returns the record with its label and its kept fields, whose values `metadata` holds by purpose."""
    if not metadata or isinstance(result, Dropped):
        return result
    kept = {purpose.removeprefix(KEPT_PREFIX): value for purpose, value in metadata.items() if purpose != "label"}
    return result._replace(label=metadata.get("label") or None, fields=kept or None)


def with_pair(result: Record | Dropped, second_text: str) -> Record | Dropped:
    """Returns the record with the second text of a pair stored among its fields, unless that text is blank."""
    if isinstance(result, Dropped):
        return result
    second_text = clean_text(second_text)
    if not second_text:
        return result
    fields = dict(result.fields or {})
    fields[PAIR_FIELD] = second_text
    return result._replace(fields=fields)
