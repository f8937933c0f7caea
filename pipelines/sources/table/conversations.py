"""Puts conversations together from a row per turn, and finds the customer whom each belongs to.

A conversation has the date of its last turn. Conversation ids may repeat between customers. The agents' rows that name
no customer then stop the job if the id has two customers. They are malformed if, beside one customer, the id has:

- a customer's row without a user id;
- a customer whom --exclude-users lists; or
- agents' rows of which some hold that customer's id and others another id.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Set
from datetime import datetime
from decimal import Decimal
from typing import NamedTuple

from pipelines.dataset import DataError, Message
from pipelines.dataset.errors import quoted
from pipelines.dataset.shard import hash_user
from pipelines.formats.cells import BadFile
from pipelines.records.record import (
    DUPLICATE,
    EMPTY,
    EXCLUDED,
    MALFORMED,
    MAX_RECORD_SIZE,
    NO_OWNER,
    SHARED,
    Dropped,
    Record,
)
from pipelines.sources.table.chats import chat_record, conversation_too_large
from pipelines.sources.table.columns import KEPT_PREFIX, with_metadata
from pipelines.sources.table.speakers import CUSTOMER, SYSTEM, Roles

SHARED_NOT_COVERED = (
    "Any thread that several customers share was dropped if an agent's turn in it could answer either. So one customer "
    "can cost another a thread by writing in it, and the guarantee does not cover that effect on other people's data."
)
_TURN_OVERHEAD = 8  # added to each turn's size, so that a flood of empty turns meets the limit too
_USUAL_ROLES = Roles()

_Place = tuple[int | Decimal, int]  # a turn's position and its depth


class Turn(NamedTuple):
    """One row of a table that has a row per turn."""

    file: str
    line: int
    conversation: str  # its id
    position: int | Decimal  # the turn's number, or its time in seconds
    depth: int  # in a chain of replies, how many lead down to it; it orders the turns at one position
    role: str  # as the file spells it
    speaker: str | None  # the row's id: the customer's, an agent's, or none
    text: str
    date: datetime | None
    metadata: Mapping[str, str] | None  # the label, the kept fields and the system turn, by purpose
    problem: str  # why the row is malformed, if it is. It still shows who took part.


def assemble_conversations(
    turns: Iterable[Turn], roles: Roles, has_users: bool, excluded: Set[bytes], drop_shared: bool
) -> Iterator[Record | Dropped]:
    """Yields a record for each conversation, and a `Dropped` for the rows that are left out.

    `turns` holds every turn of some conversations, in any order. `excluded` holds the hashes of the users whom
    --exclude-users lists. `drop_shared` drops a conversation whose agents' turns may answer more than one customer.
    """
    for conversation in _group_by_conversation(turns):
        for turn in conversation:
            if turn.problem:
                yield Dropped(MALFORMED, turn.line, turn.problem, turn.file)
        try:
            if has_users:
                yield from _join_by_customer(conversation, roles, excluded, drop_shared)
            else:
                yield from _join_turns(None, [turn for turn in conversation if not turn.problem], roles)
        except BadFile as error:
            raise _error_at(conversation[0], error) from None


def _group_by_conversation(turns: Iterable[Turn]) -> Iterable[list[Turn]]:
    """Returns the turns of each conversation id. Raises DataError as soon as one is over the size limit."""
    conversations: dict[str, list[Turn]] = defaultdict(list)
    sizes: Counter[str] = Counter()
    for turn in turns:
        conversations[turn.conversation].append(turn)
        sizes[turn.conversation] += len(turn.text) + _TURN_OVERHEAD
        if sizes[turn.conversation] > MAX_RECORD_SIZE:
            raise _error_at(turn, conversation_too_large())
    return conversations.values()


def _error_at(turn: Turn, error: BadFile) -> DataError:
    return DataError(f"{turn.file}, line {turn.line}: {error}")


def _file_and_line(turn: Turn) -> tuple[str, int]:
    return turn.file, turn.line


def _join_by_customer(
    turns: list[Turn], roles: Roles, excluded: Set[bytes], drop_shared: bool
) -> Iterator[Record | Dropped]:
    """Yields a conversation for each customer under one conversation id, and the rows that are dropped.

    Several customers may use the same conversation id. A row with a customer's id stays with that customer. An
    agent's row without one joins the customer only if there is no other whom it could answer.
    """
    customers = {turn.speaker for turn in turns if roles.is_customer(turn.role)}  # None is a customer without an id
    excluded_speakers = _excluded_speakers(turns, excluded)
    owners = sorted(filter(None, customers | excluded_speakers))
    turns_by_owner, unassigned, ownerless_rows = _group_by_owner(turns, owners, roles)
    if unassigned:
        _refuse_unknown_roles(unassigned, roles)
        remaining_customers = {name for name in customers - excluded_speakers if name is not None}
        is_shared = len(customers) > 1 or _agent_answers_another_customer(turns, customers, roles)
        if len(remaining_customers) > 1 and not drop_shared:
            raise _second_customer_error([turn for turn in turns if turn.speaker in remaining_customers])
        if not any(customers):  # no customer has an id
            ownerless_rows += len(unassigned)
        elif not remaining_customers:
            yield Dropped(EXCLUDED, rows=len(unassigned))
        elif is_shared and drop_shared:
            customers_rows = sum(len(turns_by_owner.pop(customer)) for customer in remaining_customers)
            yield Dropped(SHARED, rows=customers_rows + len(unassigned))
        elif is_shared:
            problem = (
                "another or an unnamed customer shares this conversation's id, and this turn may answer either; "
                "--drop-shared leaves such conversations out"
            )
            yield from (Dropped(MALFORMED, turn.line, problem, turn.file) for turn in unassigned)
        else:
            (only_customer,) = remaining_customers
            turns_by_owner[only_customer] += unassigned
    if ownerless_rows:
        yield Dropped(NO_OWNER, rows=ownerless_rows)
    for owner, owned_turns in turns_by_owner.items():
        if owner in excluded_speakers:
            yield Record(owner, "", rows=len(owned_turns))  # packing drops it, and counts its rows as excluded
        else:
            yield from _join_turns(owner, owned_turns, roles)


def _excluded_speakers(turns: list[Turn], excluded: Set[bytes]) -> set[str]:
    """Returns the ids on these rows, whatever their roles, whose hashes are in `excluded`."""
    if not excluded:
        return set()
    speakers = {turn.speaker for turn in turns}
    return {speaker for speaker in speakers if speaker and hash_user(speaker) in excluded}


def _group_by_owner(
    turns: list[Turn], owners: list[str], roles: Roles
) -> tuple[dict[str, list[Turn]], list[Turn], int]:
    """Divides the well-formed rows in three.

    Returns the rows that hold each owner's id, the other rows that are not a customer's, and the number of
    customers' rows without an id.
    """
    turns_by_owner: dict[str, list[Turn]] = {owner: [] for owner in owners}
    unassigned = []
    ownerless_rows = 0
    for turn in turns:
        if turn.problem:
            continue
        if turn.speaker in turns_by_owner:
            turns_by_owner[turn.speaker].append(turn)
        elif roles.is_customer(turn.role):
            ownerless_rows += 1
        else:
            unassigned.append(turn)
    return turns_by_owner, unassigned, ownerless_rows


def _agent_answers_another_customer(turns: list[Turn], customers: Set[str | None], roles: Roles) -> bool:
    """Returns whether the agents' rows point to a customer who has no row of their own here.

    If some agent's row holds the customer's id, the table marks each answer with whom it answers. Any other id is
    then another customer's, unless it is the name of a role, such as `system`.
    """
    other_ids = {turn.speaker for turn in turns} - customers
    if not any(name and _USUAL_ROLES.is_customer(name) is not False for name in other_ids):
        return False
    return any(turn.speaker in customers and roles.stored_name(turn.role) not in (CUSTOMER, SYSTEM) for turn in turns)


def _refuse_unknown_roles(turns: list[Turn], roles: Roles) -> None:
    """Raises DataError if a row has an id and an unknown role, since it may be a customer's."""
    doubtful_turns = [turn for turn in turns if turn.speaker and roles.is_customer(turn.role) is None]
    if doubtful_turns:
        turn = min(doubtful_turns, key=_file_and_line)
        raise DataError(
            f"{turn.file}, line {turn.line}: cannot tell whether the role {quoted(turn.role)} is the customer's. "
            "Name the customer's role with --customer-role, and the agent's with --agent-role."
        )


def _second_customer_error(turns: list[Turn]) -> DataError:
    """Returns the error for a conversation whose agents' turns could belong to either of two customers.

    The job stops unless told otherwise, because dropping the conversation lets one user take away the data of any
    number of others.
    """
    first, *later_turns = sorted(turns, key=_file_and_line)
    second = next(turn for turn in later_turns if turn.speaker != first.speaker)
    return DataError(
        f"{second.file}, line {second.line}: this conversation has a second customer (the first is in {first.file}, "
        f"line {first.line}), so the agents' turns have no one owner. Pass --drop-shared to leave such conversations "
        "out, give each customer's its own id, or put on every row the id of the customer whom it belongs to."
    )


def _join_turns(customer: str | None, turns: list[Turn], roles: Roles) -> Iterator[Record | Dropped]:
    """Yields one conversation's record, after counts of its empty and repeated rows, or why all of it is dropped."""
    metadata = _merge_metadata(turns)
    if isinstance(metadata, Dropped):
        yield metadata
        return
    turns_with_text = [turn for turn in turns if turn.text]
    distinct = {
        ((turn.position, turn.depth), roles.stored_name(turn.role) or "unknown", turn.text) for turn in turns_with_text
    }
    # Two turns at one position can be a question and its answer. More cannot be put in order.
    if len(distinct) > 2 and len({position for position, _, _ in distinct}) == 1:
        first = min(turns, key=_file_and_line)
        problem = "all turns of this conversation have one number or time; name a finer one with --order-field"
        yield Dropped(MALFORMED, first.line, problem, first.file, len(turns))
        return
    if empty_rows := len(turns) - len(turns_with_text):
        yield Dropped(EMPTY, rows=empty_rows)
    if duplicate_rows := len(turns_with_text) - len(distinct):
        yield Dropped(DUPLICATE, rows=duplicate_rows)
    if distinct:
        messages = [Message(role, text) for _, role, text in sorted(distinct, key=_speaking_order)]
        # A conversation is dated by its end, so that nothing said after a split's date is trained on.
        date = max((turn.date for turn in turns if turn.date), default=None)
        system = metadata.pop("system", "")
        result = with_metadata(chat_record(customer, messages, date, system=system), metadata)
        yield result._replace(rows=len(messages))


def _speaking_order(turn: tuple[_Place, str, str]) -> tuple[_Place, bool, str, str]:
    """Returns a turn's sort key. Row order must not matter, so a tie goes to the customer, then by role and text."""
    position, role, text = turn
    return position, role != CUSTOMER, role, text


def _merge_metadata(turns: list[Turn]) -> dict[str, str] | Dropped:
    """Returns the conversation's label and kept fields, which may stand on any of its rows.

    If two rows give different values, it returns a `Dropped` for the whole conversation.
    """
    merged: dict[str, str] = {}
    for turn in sorted((turn for turn in turns if turn.metadata), key=_file_and_line):
        for purpose, value in (turn.metadata or {}).items():
            earlier_value = merged.get(purpose)
            if not earlier_value:
                merged[purpose] = value
            elif value and value != earlier_value:
                problem = f"the rows of this conversation differ in their {quoted(purpose.removeprefix(KEPT_PREFIX))}"
                return Dropped(MALFORMED, turn.line, problem, turn.file, len(turns))
    return merged
