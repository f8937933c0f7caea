"""Chats: who speaks, the layouts of a list of turns, and the plain text that stands for one."""

import ast
import functools
import json
import unicodedata
import warnings
from collections.abc import Iterable
from datetime import datetime
from typing import Any

from pipelines.dataset import Message
from pipelines.formats.cells import BadFile, BadRow
from pipelines.formats.fields import is_unicode, name_key
from pipelines.formats.json_values import TooDeep, decode_json
from pipelines.records.identity import AmbiguousId, normalise_id
from pipelines.records.record import MAX_RECORD_SIZE, Dropped, Record, clean, record

# The same for every layout, so that all give one fingerprint.
CHATS_NOT_COVERED = (
    "A conversation belongs to its customer. The agents who answered in it are not protected, "
    "since their turns are spread over many customers.",
    "If chats came as a row per turn, each conversation id is taken to be one customer's. Where it is not, an "
    "agent's turn may be kept for the wrong customer, or be lost to one because of another's row.",
)
# Roles are stored under the names that chat templates expect.
CUSTOMER, AGENT = "user", "assistant"
_CUSTOMERS = ("user", "customer", "human", "client", "visitor", "caller", "enduser", "prompter")
_AGENTS = ("assistant", "agent", "bot", "chatbot", "gpt", "chatgpt", "ai", "model", "support", "operator", "staff")
_OTHERS = dict.fromkeys(_AGENTS, AGENT) | {
    "system": "system",
    "developer": "system",
    "tool": "tool",
    "function": "tool",
}
_ROLE_KEYS = ("role", "from", "speaker", "sender")
_CONTENT_KEYS = ("content", "value", "text", "message", "parts")


@functools.lru_cache(maxsize=1 << 10)
def _role_key(role: str) -> str:
    """A transcript writes `Customer:`."""
    return name_key(unicodedata.normalize("NFKC", role)).rstrip(".:")


class Roles:
    """`customer_roles` replaces the usual names for the customer, and makes every other role someone else's."""

    def __init__(self, customer_roles: Iterable[str] = ()) -> None:
        named = [_role_key(role) for role in customer_roles]
        self._complete = bool(named)
        others = dict.fromkeys(_CUSTOMERS, AGENT) | _OTHERS
        self._names = others | dict.fromkeys(named or _CUSTOMERS, CUSTOMER)

    def name(self, role: str) -> str:
        return self._names.get(_role_key(role)) or " ".join(role.lower().split())

    def is_customer(self, role: str) -> bool | None:
        """None if the role does not tell."""
        if name := self._names.get(_role_key(role)):
            return name == CUSTOMER
        return False if self._complete else None


def chat(
    user: str | None, turns: Iterable[tuple[str, str]], date: datetime | None = None, url: str | None = None
) -> Record | Dropped:
    """One example from (role, content) pairs. Turns without text are left out."""
    messages = tuple(Message(role, text) for role, content in turns if (text := clean(content)))
    text = "\n\n".join(f"{role}: {content}" for role, content in messages)
    if len(text) > MAX_RECORD_SIZE:
        raise conversation_too_large()
    return record(user, text, date=date, url=url, messages=messages)


def conversation_too_large() -> BadFile:
    return BadFile(
        f"a conversation is over the limit of {MAX_RECORD_SIZE >> 20} MiB. Cut it into several, each with its own id."
    )


def read_turns(value: object, roles: Roles, user_key: str | None, user: str | None = None) -> list[tuple[str, str]]:
    """The (role, content) pairs of a list of turns, or of such a list written out as text.

    A customer's turn that has an id under `user_key` must have the row's, `user`.
    """
    if isinstance(value, str):
        value = _parse(value) if value.strip() else None
    if value is None:
        return []
    if not isinstance(value, list):
        raise BadRow("the messages are not a list of turns")
    turns, speakers = [], dict[str, set[str]]()
    for turn in map(_fields, value):
        role = next((turn[key] for key in _ROLE_KEYS if turn.get(key)), None)
        contents = [turn[key] for key in _CONTENT_KEYS if key in turn]
        if not isinstance(role, str) or not role.strip() or not (contents or "toolcalls" in turn):
            raise BadRow("a turn lacks a role and content, or a from and value")
        content = _text(next(filter(None, contents), None))
        if not is_unicode(role + content):
            raise BadRow("a turn is not valid text")
        turns.append((roles.name(role), content))
        for key in ("name", user_key) if user_key and roles.is_customer(role) else ():
            if speaker := _speaker(turn.get(key)):
                speakers.setdefault(key, set()).add(speaker)
            # The one name may be the row's field for the id and the turn's for the role, as `sender` may.
            if speaker and user and key == user_key and speaker != user and turn[key] != role:
                raise BadRow("the conversation has two customers: a turn's id is not its row's")
    if any(len(names) > 1 for names in speakers.values()):
        raise BadRow("the conversation has two customers, and cannot be given to one")
    return turns


def _parse(text: str) -> Any:
    try:
        return decode_json(text)
    except TooDeep as error:
        raise BadFile(str(error)) from None
    except json.JSONDecodeError:
        pass
    try:  # pandas writes a column of lists to CSV in Python's own spelling
        with warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(text.strip())
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        raise BadRow("the messages are not valid JSON") from None


def _fields(turn: Any) -> dict[str, Any]:
    """JSON objects arrive as tuples of pairs, and Parquet's as dicts."""
    try:
        if isinstance(turn, dict | tuple):
            return {name_key(key): value for key, value in dict(turn).items()}
    except (TypeError, ValueError):
        pass
    raise BadRow("a turn is not an object")


def _text(content: Any) -> str:
    """Of content in several parts, the text is kept, and images and the like are not."""
    texts = []
    for part in content if isinstance(content, list) else [content]:
        text = _fields(part).get("text") if isinstance(part, dict | tuple) else part
        if not isinstance(text, str | int | float | None):
            raise BadRow("a turn's content is not text")
        texts += [] if text is None else [str(text)]
    return "\n".join(texts)


def _speaker(value: object) -> str | None:
    try:
        return normalise_id(str(value))
    except AmbiguousId:
        return str(value)
