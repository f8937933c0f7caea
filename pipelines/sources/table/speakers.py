"""Who speaks in a chat: what its roles stand for, and whether it is one customer's at all."""

import functools
import unicodedata
from collections.abc import Iterable, Sequence

from pipelines.dataset import DataError
from pipelines.formats.cells import BadFile, BadRow
from pipelines.formats.fields import name_key
from pipelines.formats.json_values import JsonNumber
from pipelines.formats.nested import object_fields
from pipelines.records.identity import AmbiguousId, normalise_id
from pipelines.sources.table.tool_use import TOOL, Fields

# Roles are stored under the names that chat templates expect.
CUSTOMER = "user"
AGENT = "assistant"
SYSTEM = "system"
# ShareGPT files give a call a turn of its own. The roles for its result mean that only after a call.
CALL_ROLES = ("functioncall", "toolcall")
RESULT_ROLES = ("observation", "ipython", "function_response", "tool_response", "tool_result")
ROLE_KEYS = ("role", "from", "speaker", "sender")  # under which a turn may hold its role; the first with a value counts

_AUTHOR_KEYS = ("authorid", "userid", "senderid", "fromid", "author", "user")  # and likewise its author's id
_CUSTOMER_ROLES = ("user", "customer", "human", "client", "visitor", "caller", "enduser", "prompter")
_AGENT_ROLES = ("assistant", "agent", "bot", "chatbot", "gpt", "chatgpt", "ai", "model", "support", "operator", "staff")
_NON_CUSTOMER_ROLES = dict.fromkeys(_AGENT_ROLES, AGENT) | {
    "system": SYSTEM,
    "developer": SYSTEM,
    "tool": TOOL,
    "function": TOOL,
}
_TOOL_ROLE_KEYS = frozenset(map(name_key, CALL_ROLES + RESULT_ROLES))


class GroupChat(Exception):
    """A list of turns has several speakers and no customer, so it cannot be taken as one user's."""


@functools.lru_cache(maxsize=1 << 10)
def role_key(role: str) -> str:
    """Returns the role without its letter case, spacing or final colon, since a transcript writes `Customer:`."""
    return name_key(unicodedata.normalize("NFKC", role)).rstrip(".:")


class Roles:
    """Tells what the roles in an input stand for, and above all which is the customer's.

    `customer_roles` replaces the usual names for the customer, and makes every other role someone else's.
    `agent_roles` adds to the usual names for the assistant.
    """

    def __init__(self, customer_roles: Iterable[str] = (), agent_roles: Iterable[str] = ()) -> None:
        customer_keys = [role_key(role) for role in customer_roles]
        self._customer_is_named = bool(customer_keys)
        if self._customer_is_named:
            # A usual name for the customer that is not among those named is an agent's.
            usual_names = dict.fromkeys(_CUSTOMER_ROLES, AGENT) | _NON_CUSTOMER_ROLES
            self._stored_names = usual_names | dict.fromkeys(customer_keys, CUSTOMER)
        else:
            self._stored_names = dict.fromkeys(_CUSTOMER_ROLES, CUSTOMER) | _NON_CUSTOMER_ROLES
        for role in agent_roles:
            if role_key(role) in customer_keys:
                raise DataError(f"--customer-role and --agent-role both name {role!r}. Leave one out.")
            self._stored_names[role_key(role)] = AGENT

    def stored_name(self, role: str) -> str:
        """Returns the name that the role is stored under. An unknown role keeps its own, in lower case."""
        if name := self._stored_names.get(role_key(role)):
            return name
        return " ".join(role.lower().split())

    def is_known(self, role: str) -> bool:
        """Returns whether the role is a usual one, or one that an option names."""
        return role_key(role) in self._stored_names

    def is_customer(self, role: str) -> bool | None:
        """Returns whether the role is the customer's, or None if it is unknown and no customer's role was named."""
        if name := self._stored_names.get(role_key(role)):
            return name == CUSTOMER
        return False if self._customer_is_named else None


def stored_roles(turns: Sequence[Fields], roles: Roles, user_key: str | None, user: str | None) -> list[str]:
    """Returns the role under which each of a list's turns is stored.

    `user_key` is the key of the table's user field, and `user` is the row's id. Without users, both are None. With
    them, the conversation must be that user's alone: it raises GroupChat or BadRow if the turns show otherwise.
    """
    spelled = [_spelled_role(turn, roles) for turn in turns]
    if user_key and user:
        if _are_ids_of_a_dialogue(spelled, roles, user):
            return [CUSTOMER if _speaker_id(speaker) == user else AGENT for speaker in spelled]
        _refuse_group_chat(spelled, roles)
    stored = [
        roles.stored_name(role) if role else _role_by_author(turn, user_key, user)
        for turn, role in zip(turns, spelled, strict=True)
    ]
    if not all(spelled) and CUSTOMER not in stored:
        raise BadRow("no turn is by the row's user; if the turns are a group's, read them with --records-field")
    if user_key:
        customer_turns = [turn for turn, role in zip(turns, stored, strict=True) if role == CUSTOMER]
        _check_one_customer(customer_turns, roles, user_key, user)
    return stored


def names_a_speaker(fields: Fields) -> bool:
    """Returns whether an object has a role or an author, as a turn does."""
    return any(fields.get(key) is not None for key in (*ROLE_KEYS, *_AUTHOR_KEYS))


def _spelled_role(turn: Fields, roles: Roles) -> str:
    """Returns the turn's role as the input spells it, or "" if it has none.

    A boolean or a typed number is a role only if an option names it.
    """
    for key in ROLE_KEYS:
        role = turn.get(key)
        if isinstance(role, int) and roles.is_known(str(role)):
            return str(role)
        if role:
            return role if isinstance(role, str) and role.strip() else ""
    return ""


def _are_ids_of_a_dialogue(spelled: Sequence[str], roles: Roles, user: str) -> bool:
    """Returns whether a key such as `sender` holds no roles, but the ids of the row's user and at most one other."""
    if not all(spelled) or any(map(roles.is_known, spelled)):
        return False
    speakers = set(map(_speaker_id, spelled))
    return user in speakers and len(speakers) <= 2


def _refuse_group_chat(spelled: Sequence[str], roles: Roles) -> None:
    unknown = {role_key(role) for role in spelled if role and not roles.is_known(role)} - _TOOL_ROLE_KEYS
    if len(unknown) > 1 and not any(map(roles.is_customer, spelled)):
        raise GroupChat


def _role_by_author(turn: Fields, user_key: str | None, user: str | None) -> str:
    """Returns the role of a turn that names only its author: the row's user is the customer, and others are agents."""
    author = _author_id(turn, (*_AUTHOR_KEYS, *ROLE_KEYS[1:], user_key)) if user_key else None
    if not author:
        raise BadRow("a turn lacks a role and content, or a from and value")
    return CUSTOMER if author == user else AGENT


def _author_id(turn: Fields, keys: Sequence[str]) -> str | None:
    """Returns the first id under these keys. An author may also be an object with an `id`."""
    for key in keys:
        author = turn.get(key)
        if isinstance(author, dict | tuple):
            author = object_fields(author, "a turn's author").get("id")
        if author is not None and (author_id := _speaker_id(author)):
            return author_id
    return None


def _check_one_customer(turns: Sequence[Fields], roles: Roles, user_key: str, user: str | None) -> None:
    """Raises BadRow if the customer's turns differ in their `name` or their author, or hold an id not the row's."""
    for turn in turns:
        customer = _author_id(turn, [user_key])
        # One key, such as `sender`, may hold the id in the row and the role in a turn. A role is not an id.
        if user and customer and customer != user and str(turn[user_key]) != _spelled_role(turn, roles):
            raise BadRow("the conversation has two customers: a turn's id is not its row's")
        author = _author_id(turn, _AUTHOR_KEYS)
        if user and author and author != user and _are_ids_of_one_kind(author, user):
            raise BadRow("the conversation has two customers: a turn's author is not its row's user")
    for key in ("name", user_key, *_AUTHOR_KEYS):
        if len({_author_id(turn, [key]) for turn in turns if key in turn} - {None}) > 1:
            raise BadRow("the conversation has two customers, and cannot be given to one")


def _are_ids_of_one_kind(first: str, second: str) -> bool:
    """Returns whether both are numbers, or both addresses. A name and a number may well be one person's."""
    return (first.isdigit() and second.isdigit()) or ("@" in first and "@" in second)


def _speaker_id(value: object) -> str | None:
    """Returns the normalised id, or None if the value names nobody. Ambiguous text stays as it is written."""
    try:
        return normalise_id(str(value))
    except AmbiguousId as error:
        if isinstance(value, float | JsonNumber):  # two speakers may have been rounded to one
            raise BadFile(f"{error}. Export the ids as text.") from None
        return str(value)
