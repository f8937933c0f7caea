"""Which of a table's fields hold what, and which combinations make sense."""

from collections.abc import Mapping, Sequence

from pipelines.dataset import DataError
from pipelines.dataset.example import PAIR_FIELD
from pipelines.formats.fields import Field, name_key
from pipelines.records.record import Dropped, Record, clean

KEPT = "keep:"  # followed by a field's name, the purpose of a field that is stored as it is
# What to read when no option names the content: the first of these that the input has.
USUAL_CONTENT = (
    {"text": "text"},
    {"messages": "messages"},
    {"messages": "conversations"},
    {"prompt": "prompt", "response": "response"},
    {"prompt": "prompt", "response": "completion"},
)
CONTENT = frozenset({"text", "messages", "prompt", "response", "conversation"})


def _flag(purpose: str) -> str:
    return f"--{purpose}-field"


def choose_fields(given: Mapping[str, str]) -> dict[str, Field]:
    """Maps each purpose, such as "user" or "text", to its field, with the defaults that the layout implies."""
    layouts = [
        present[0]
        for purposes in (("conversation", "text"), ("messages",), ("prompt", "response"))
        if (present := [purpose for purpose in purposes if purpose in given])
    ]
    if len(layouts) > 1:
        raise DataError(f"{_flag(layouts[0])} and {_flag(layouts[1])} describe different layouts. Leave one out.")
    if "conversation" in given:
        if "url" in given:
            raise DataError("--url-field does not apply to a row per turn. Leave it out.")
        defaults = {"text": "text", "role": "role", "order": given.get("date", "order")}
    elif stray := [purpose for purpose in ("role", "order") if purpose in given]:
        raise DataError(f"{_flag(stray[0])} is for a row per turn. Name the conversation with --conversation-field.")
    else:
        pair = {"prompt": "prompt", "response": "response"} if layouts[0] in ("prompt", "response") else {}
        defaults = pair | {"url": "url"}  # stored where a file has it
    names = defaults | dict(given)
    if "pair" in names and ("text" not in names or "conversation" in names):
        raise DataError("--pair-field is the second of two texts, and does not go with a chat. Leave it out.")

    purposes: dict[str, str] = {}
    for purpose, name in names.items():
        if not name_key(name):
            raise DataError(f"{_flag(purpose)} is empty. The field options need the name of a field.")
        other = purposes.setdefault(name_key(name), purpose)
        # A time may date and order a turn, and an id may name a user and their one conversation or page.
        if other != purpose and {other, purpose} & (CONTENT - {"conversation"} | {"role", "pair"}) and other != "url":
            raise DataError(f"{_flag(other)} and {_flag(purpose)} name the same field. Name two different ones.")
    return {
        purpose: Field(name, _flag(purpose), optional=purpose == "url" and "url" not in given)
        for purpose, name in names.items()
    }


def kept_fields(names: Sequence[str], chosen: Mapping[str, Field]) -> dict[str, Field]:
    kept = {KEPT + name: Field(name, "--keep-field") for name in sorted(set(names))}
    if "pair" in chosen and PAIR_FIELD in names:
        raise DataError(f"--pair-field is stored as {PAIR_FIELD!r}. Leave out --keep-field {PAIR_FIELD}.")
    for field in [*kept.values(), *([chosen["label"]] if "label" in chosen else [])]:
        if not field.key:
            raise DataError(f"{field.option} is empty. The field options need the name of a field.")
        if "user" in chosen and field.key == chosen["user"].key:
            raise DataError(f"{field.option} names the user's id, which is stored only as a hash. Leave it out.")
    return kept


def with_notes(result: Record | Dropped, notes: Mapping[str, str] | None) -> Record | Dropped:
    """Adds the values of the label and of the kept fields, which `notes` holds by purpose."""
    if not notes or isinstance(result, Dropped):
        return result
    kept = {purpose.removeprefix(KEPT): value for purpose, value in notes.items() if purpose != "label"}
    return result._replace(label=notes.get("label") or None, fields=kept or None)


def with_pair(result: Record | Dropped, text: str) -> Record | Dropped:
    if isinstance(result, Dropped) or not (text := clean(text)):
        return result
    return result._replace(fields={**(result.fields or {}), PAIR_FIELD: text})
