"""Chats: how a list of turns is read, and the record that a conversation becomes.

A conversation is one example. All of it belongs to its customer, the agent's turns included.
"""

import json
import re
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any

from pipelines.dataset import Message, ToolCall
from pipelines.formats.cells import BadFile, BadRow
from pipelines.formats.fields import is_unicode, name_key
from pipelines.formats.nested import object_fields, parse_nested
from pipelines.records.record import MAX_RECORD_SIZE, Dropped, Record, clean_text, make_record
from pipelines.sources.table.speakers import (
    AGENT,
    CALL_ROLES,
    RESULT_ROLES,
    ROLE_KEYS,
    SYSTEM,
    Roles,
    names_a_speaker,
    role_key,
    stored_roles,
)
from pipelines.sources.table.tool_use import (
    TOOL,
    Fields,
    calls_in_turn,
    holds_objects,
    read_calls,
    result_turn,
    tool_use_in_parts,
)

# The keys under which a turn may hold its content, or a part of that its text. The first that has a value counts.
_CONTENT_KEYS = ("content", "value", "text", "message", "parts", "body")
_TEXT_TYPES = ("text", "inputtext", "outputtext")
_OPENS_A_LIST_OF_OBJECTS = re.compile(r"\s*\[\s*\{")
_ROLE_IN_TEXT = re.compile(rf"""(?i)['"](?:{"|".join(ROLE_KEYS)})['"]\s*:\s*['"]([^'"]{{1,100}})['"]""")


def chat_record(
    user: str | None, turns: Iterable[Message], date: datetime | None = None, url: str | None = None, system: str = ""
) -> Record | Dropped:
    """Returns one record for a conversation. A turn without text is left out, unless it is a call or its result.

    The record holds the turns as messages, and also as plain text with a paragraph for each. `system` becomes its
    first turn, unless it has no other, or already opens with that one.
    """
    messages: list[Message] = []
    follows_call = False
    for turn in turns:
        content = clean_text(turn.content)
        if content or turn.tool_calls or (turn.role == TOOL and follows_call):
            follows_call = _awaits_result(turn, follows_call)
            messages.append(turn if content == turn.content else turn._replace(content=content))
    if messages and (system := clean_text(system)) and messages[0] != Message(SYSTEM, system):
        messages.insert(0, Message(SYSTEM, system))
    text = "\n\n".join(map(_paragraph, messages))
    if len(text) > MAX_RECORD_SIZE:
        raise conversation_too_large()
    return make_record(user, text, date=date, url=url, messages=tuple(messages))


def _awaits_result(turn: Message, follows_call: bool) -> bool:
    """Returns whether a result may come after this turn: it has calls, or is itself a result that follows some."""
    return bool(turn.tool_calls) or (follows_call and turn.role == TOOL)


def _paragraph(turn: Message) -> str:
    """Returns a turn as plain text, with a line for each call, as in `find({"order": 7})`."""
    calls = [f"{call.name}({json.dumps(call.arguments, ensure_ascii=False)})" for call in turn.tool_calls]
    return f"{turn.role}: " + "\n".join(filter(None, [turn.content, *calls]))


def conversation_too_large() -> BadFile:
    """Returns the error for a conversation that is over the size limit of one record."""
    return BadFile(
        f"a conversation is over the limit of {MAX_RECORD_SIZE >> 20} MiB. Cut it into several, each with its own id."
    )


def holds_turns(value: object, roles: Roles) -> bool:
    """Returns whether a cell that may be a text is a list of turns.

    Written out as text, a list counts only if it names a known role, since a prompt or a response may well be JSON.
    """
    if isinstance(value, str):
        return bool(_OPENS_A_LIST_OF_OBJECTS.match(value)) and any(map(roles.is_known, _ROLE_IN_TEXT.findall(value)))
    return isinstance(value, list)


def list_turns(value: object) -> list[Fields]:
    """Returns the fields of each turn in a list, or in a list written out as text."""
    if isinstance(value, str):
        value = parse_nested(value, "the messages")
    if value is None:
        return []
    if not isinstance(value, list):
        raise BadRow("the messages are not a list of turns")
    return [object_fields(item, "a turn") for item in value]


def read_turns(
    turns: Sequence[Fields | Message], roles: Roles, user_key: str | None = None, user: str | None = None
) -> list[Message]:
    """Returns the messages that the turns stand for. One that already is a message stays as it is.

    `user_key` is the key of the table's user field, and `user` is the row's id. With them, a conversation that is not
    one customer's is refused, as `stored_roles` describes.
    """
    role_of_each = iter(stored_roles([turn for turn in turns if isinstance(turn, dict)], roles, user_key, user))
    messages: list[Message] = []
    follows_call = False
    for turn in turns:
        for message in _messages_in(turn, next(role_of_each), follows_call) if isinstance(turn, dict) else [turn]:
            if not is_unicode(message.role + message.content):
                raise BadRow("a turn is not valid text")
            follows_call = _awaits_result(message, follows_call)
            messages.append(message)
    return messages


def _content_of(turn: Fields) -> Any:
    """Returns a turn's content. A turn that only calls tools has none."""
    contents = [turn[key] for key in _CONTENT_KEYS if key in turn]
    if not contents and "toolcalls" not in turn and "functioncall" not in turn:
        raise BadRow("a turn lacks a role and content, or a from and value")
    # If all are empty, the first that is not null counts, since a tool may well return 0 or an empty list.
    return next(filter(None, contents), next((item for item in contents if item is not None), None))


def _messages_in(turn: Fields, role: str, follows_call: bool) -> list[Message]:
    """Returns the messages that one turn stands for. Results among its parts become turns of their own, before it."""
    content = _content_of(turn)
    if role == TOOL or (follows_call and role in RESULT_ROLES):
        results = [part for part in tool_use_in_parts(content, strict=False) if isinstance(part, Message)]
        return results or [result_turn(turn, content)]
    if role_key(role) in CALL_ROLES and holds_objects(content):
        return [Message(AGENT, "", tool_calls=read_calls(content))]
    parts = list(tool_use_in_parts(content))
    calls = [*(part for part in parts if isinstance(part, ToolCall)), *calls_in_turn(turn)]
    if calls and role != AGENT:
        raise BadRow("a turn that is not the assistant's has a tool call")
    results = [part for part in parts if isinstance(part, Message)]
    text = content_text(None if content is False else content)
    return results if results and not text and not calls else [*results, Message(role, text, tool_calls=calls)]


def content_text(content: Any) -> str:
    """Returns the text of a turn's content. Of content in several parts, images and the like are left out."""
    parts = content if isinstance(content, list) else [content]
    texts = []
    kinds = set()  # the types of the parts that have text
    for part in parts:
        fields = object_fields(part, "a turn") if isinstance(part, dict | tuple) else None
        text = part if fields is None else _text_of_part(fields)
        if text is None:
            continue
        if not isinstance(text, str | int | float):
            raise BadRow("a turn's content is not text")
        texts.append(str(text))
        if fields and isinstance(kind := fields.get("type"), str):
            kinds.add(name_key(kind))
    # Parts of the type `text` are blocks. Types such as `bold` and `link` mark stretches of one running text.
    is_running_text = bool(kinds) and kinds.isdisjoint(_TEXT_TYPES)
    return ("" if is_running_text else "\n").join(texts)


def is_text_in_parts(value: object) -> bool:
    """Returns whether a cell is one text as a list of parts: objects with a `type` and a `text`, and perhaps strings.

    Strings alone do not show what should join them. Objects alone that name a speaker may be several people's messages.
    """
    if not isinstance(value, list) or not all(isinstance(part, str | dict | tuple) for part in value):
        return False
    objects = [object_fields(part, "a part of the text") for part in value if not isinstance(part, str)]
    if not all(isinstance(part.get(key), str) for part in objects for key in ("type", "text")):
        return False
    has_strings = len(objects) < len(value)
    return bool(objects) if has_strings else not any(map(names_a_speaker, objects))


def _text_of_part(part: Fields) -> object:
    """Returns the text of one part of a turn's content, or None if it is an image or the like."""
    kind = part.get("type")
    is_text = isinstance(kind, str) and name_key(kind) in _TEXT_TYPES
    # In a part of another type, a key such as `value` holds something else, such as an image's path.
    keys = ("text", *_CONTENT_KEYS) if is_text or kind is None else ("text",)
    value = next((part[key] for key in keys if part.get(key) is not None), None)
    if value is None and is_text and any(isinstance(item, str) and item for key, item in part.items() if key != "type"):
        raise BadRow("a part of a turn has its text under an unknown key; call it text")
    return content_text(value) if isinstance(value, list | dict | tuple) else value
