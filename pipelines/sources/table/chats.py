"""Chats: who speaks, how a list of turns is read, and the record that a conversation becomes.

A conversation is one example. All of it belongs to its customer, the agent's turns included.
"""

import functools
import json
import unicodedata
from collections.abc import Iterable
from datetime import datetime
from typing import Any

from pipelines.dataset import Message, ToolCall
from pipelines.formats.cells import BadFile, BadRow
from pipelines.formats.fields import is_unicode, name_key
from pipelines.formats.nested import object_fields, parse_nested
from pipelines.records.identity import AmbiguousId, normalise_id
from pipelines.records.record import MAX_RECORD_SIZE, Dropped, Record, clean_text, make_record
from pipelines.sources.table.tool_use import (
    TOOL,
    calls_in_turn,
    holds_objects,
    read_calls,
    result_turn,
    tool_use_in_parts,
)

# The same for every layout, so that the same chats give a dataset with the same fingerprint in all of them.
CHATS_NOT_COVERED = (
    "A conversation belongs to its customer. The agents who answered in it are not protected, "
    "since their turns are spread over many customers.",
    "If chats came as a row per turn, each conversation id is taken to be one customer's. Where it is not, an "
    "agent's turn may be kept for the wrong customer, or be lost to one because of another's row.",
)
# Roles are stored under the names that chat templates expect.
CUSTOMER = "user"
AGENT = "assistant"
_CUSTOMER_ROLES = ("user", "customer", "human", "client", "visitor", "caller", "enduser", "prompter")
_AGENT_ROLES = ("assistant", "agent", "bot", "chatbot", "gpt", "chatgpt", "ai", "model", "support", "operator", "staff")
_NON_CUSTOMER_ROLES = dict.fromkeys(_AGENT_ROLES, AGENT) | {
    "system": "system",
    "developer": "system",
    "tool": TOOL,
    "function": TOOL,
}
# ShareGPT files give a call a turn of its own. The roles for its result mean that only after a call.
_CALL_ROLES = ("functioncall", "toolcall")
_RESULT_ROLES = ("observation", "ipython", "function_response", "tool_response", "tool_result")
# The keys under which a turn may hold its role and its content. The first that has a value counts.
_ROLE_KEYS = ("role", "from", "speaker", "sender")
_CONTENT_KEYS = ("content", "value", "text", "message", "parts")


@functools.lru_cache(maxsize=1 << 10)
def _role_key(role: str) -> str:
    """Returns the role without its letter case, spacing or final colon, since a transcript writes `Customer:`."""
    return name_key(unicodedata.normalize("NFKC", role)).rstrip(".:")


class Roles:
    """Tells what the roles in an input stand for, and above all which is the customer's.

    `customer_roles` replaces the usual names for the customer, and makes every other role someone else's.
    """

    def __init__(self, customer_roles: Iterable[str] = ()) -> None:
        customer_keys = [_role_key(role) for role in customer_roles]
        self._customer_is_named = bool(customer_keys)
        if self._customer_is_named:
            # A usual name for the customer that is not among those named is an agent's.
            usual_names = dict.fromkeys(_CUSTOMER_ROLES, AGENT) | _NON_CUSTOMER_ROLES
            self._stored_names = usual_names | dict.fromkeys(customer_keys, CUSTOMER)
        else:
            self._stored_names = dict.fromkeys(_CUSTOMER_ROLES, CUSTOMER) | _NON_CUSTOMER_ROLES

    def stored_name(self, role: str) -> str:
        """Returns the name that the role is stored under. An unknown role keeps its own, in lower case."""
        if name := self._stored_names.get(_role_key(role)):
            return name
        return " ".join(role.lower().split())

    def is_customer(self, role: str) -> bool | None:
        """Returns whether the role is the customer's, or None if it is unknown and no customer's role was named."""
        if name := self._stored_names.get(_role_key(role)):
            return name == CUSTOMER
        return False if self._customer_is_named else None


def chat_record(
    user: str | None, turns: Iterable[Message], date: datetime | None = None, url: str | None = None
) -> Record | Dropped:
    """Returns one record for a conversation. A turn without text is left out, unless it is a call or its result.

    The record holds the turns as messages, and also as plain text with a paragraph for each.
    """
    messages: list[Message] = []
    follows_call = False
    for turn in turns:
        content = clean_text(turn.content)
        if content or turn.tool_calls or (turn.role == TOOL and follows_call):
            follows_call = _awaits_result(turn, follows_call)
            messages.append(turn if content == turn.content else turn._replace(content=content))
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


def read_turns(value: object, roles: Roles, user_key: str | None, user: str | None = None) -> list[Message]:
    """Returns the messages in a list of turns, or in such a list written out as text.

    A conversation must have one customer. `user_key` is the key of the table's user field, and `user` is the row's
    id. If there is such a field, it raises BadRow when the customer's turns differ in their `name` or their id, or
    hold an id other than the row's.
    """
    if isinstance(value, str):
        value = parse_nested(value, "the messages")
    if value is None:
        return []
    if not isinstance(value, list):
        raise BadRow("the messages are not a list of turns")
    turns: list[Message] = []
    customers_by_key: dict[str, set[str]] = {}
    follows_call = False
    for item in value:
        turn = object_fields(item, "a turn")
        role, content = _role_and_content(turn)
        for message in _messages_in(turn, roles.stored_name(role), content, follows_call):
            if not is_unicode(role + message.content):
                raise BadRow("a turn is not valid text")
            follows_call = _awaits_result(message, follows_call)
            turns.append(message)
        if not user_key or not roles.is_customer(role):
            continue
        for key in ("name", user_key):
            customer = _speaker_id(turn.get(key))
            if not customer:
                continue
            customers_by_key.setdefault(key, set()).add(customer)
            # One key, such as `sender`, may hold the id in the row and the role in a turn. A role is not an id.
            if user and key == user_key and customer != user and turn[key] != role:
                raise BadRow("the conversation has two customers: a turn's id is not its row's")
    if any(len(customers) > 1 for customers in customers_by_key.values()):
        raise BadRow("the conversation has two customers, and cannot be given to one")
    return turns


def _role_and_content(turn: dict[str, Any]) -> tuple[str, Any]:
    """Returns a turn's role, as it is spelt, and its content. A turn that only calls tools has none."""
    role = next((turn[key] for key in _ROLE_KEYS if turn.get(key)), None)
    contents = [turn[key] for key in _CONTENT_KEYS if key in turn]
    has_content = bool(contents) or "toolcalls" in turn or "functioncall" in turn
    if not isinstance(role, str) or not role.strip() or not has_content:
        raise BadRow("a turn lacks a role and content, or a from and value")
    # If all are empty, the first that is not null counts, since a tool may well return 0 or an empty list.
    return role, next(filter(None, contents), next((item for item in contents if item is not None), None))


def _messages_in(turn: dict[str, Any], role: str, content: Any, follows_call: bool) -> list[Message]:
    """Returns the messages that one turn stands for. Results among its parts become turns of their own, before it."""
    if role == TOOL or (follows_call and role in _RESULT_ROLES):
        results = [part for part in tool_use_in_parts(content, strict=False) if isinstance(part, Message)]
        return results or [result_turn(turn, content)]
    if _role_key(role) in _CALL_ROLES and holds_objects(content):
        return [Message(AGENT, "", tool_calls=read_calls(content))]
    parts = list(tool_use_in_parts(content))
    calls = [*(part for part in parts if isinstance(part, ToolCall)), *calls_in_turn(turn)]
    if calls and role != AGENT:
        raise BadRow("a turn that is not the assistant's has a tool call")
    results = [part for part in parts if isinstance(part, Message)]
    text = _content_text(content or None)
    return results if results and not text and not calls else [*results, Message(role, text, tool_calls=calls)]


def _content_text(content: Any) -> str:
    """Returns the text of a turn's content. Of content in several parts, images and the like are left out."""
    parts = content if isinstance(content, list) else [content]
    texts = []
    for part in parts:
        text = object_fields(part, "a turn").get("text") if isinstance(part, dict | tuple) else part
        if text is None:
            continue
        if not isinstance(text, str | int | float):
            raise BadRow("a turn's content is not text")
        texts.append(str(text))
    return "\n".join(texts)


def _speaker_id(value: object) -> str | None:
    """Returns the normalised id, or None if the value names nobody. An ambiguous id stays as it is written."""
    try:
        return normalise_id(str(value))
    except AmbiguousId:
        return str(value)
