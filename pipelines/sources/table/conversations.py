"""Puts conversations together from a row per turn, and finds the customer whom each belongs to."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Set
from datetime import datetime
from decimal import Decimal
from typing import NamedTuple

from pipelines.dataset import DataError
from pipelines.dataset.errors import quoted
from pipelines.dataset.shard import hash_user
from pipelines.formats.cells import BadFile
from pipelines.records.record import DUPLICATE, EMPTY, EXCLUDED, MALFORMED, MAX_RECORD_SIZE, NO_OWNER, Dropped, Record
from pipelines.sources.table.chats import CUSTOMER, Roles, chat, conversation_too_large
from pipelines.sources.table.columns import KEPT, with_notes

_TURN_OVERHEAD = 8  # so that a flood of empty turns meets the limit too
_USUAL_ROLES = Roles()


class Turn(NamedTuple):
    file: str
    line: int
    conversation: str
    position: int | Decimal
    role: str  # as the file spells it
    speaker: str | None  # the row's id: the customer's, an agent's, or none
    text: str
    date: datetime | None
    notes: Mapping[str, str] | None  # the label and the kept fields, by purpose
    problem: str  # why the row is malformed, if it is. It still shows who took part.


def assemble(turns: Iterable[Turn], roles: Roles, userless: bool, excluded: Set[bytes]) -> Iterator[Record | Dropped]:
    """`turns` holds every turn of some conversations, in any order."""
    conversations: dict[str, list[Turn]] = defaultdict(list)
    sizes: Counter[str] = Counter()
    try:
        for turn in turns:
            conversations[turn.conversation].append(turn)
            sizes[turn.conversation] += len(turn.text) + _TURN_OVERHEAD
            if sizes[turn.conversation] > MAX_RECORD_SIZE:
                raise conversation_too_large()
        for members in conversations.values():
            turn = members[0]
            yield from (Dropped(MALFORMED, row.line, row.problem, row.file) for row in members if row.problem)
            if userless:
                yield from _conversation(None, [row for row in members if not row.problem], roles)
            else:
                yield from _by_customer(members, roles, excluded)
    except BadFile as error:
        raise DataError(f"{turn.file}, line {turn.line}: {error}") from None


def _by_customer(turns: list[Turn], roles: Roles, excluded: Set[bytes]) -> Iterator[Record | Dropped]:
    """Conversation ids may repeat between customers, so a row that names none needs the only one there is."""
    customers = {turn.speaker for turn in turns if roles.is_customer(turn.role)}  # None: one without an id
    speakers = {turn.speaker for turn in turns} if excluded else ()
    erased = {speaker for speaker in speakers if speaker and hash_user(speaker) in excluded}
    own: dict[str, list[Turn]] = {name: [] for name in sorted(filter(None, customers | erased))}
    loose, ownerless = [], 0
    for turn in turns:
        if turn.problem:
            continue
        if turn.speaker in own:
            own[turn.speaker].append(turn)
        elif roles.is_customer(turn.role):
            ownerless += 1
        else:
            loose.append(turn)
    if loose:
        _refuse_unknown_roles(loose, roles)
        staying = customers - erased - {None}
        if len(staying) > 1:
            raise _second_customer([turn for turn in turns if turn.speaker in staying])
        if not any(customers):
            ownerless += len(loose)
        elif not staying:
            yield Dropped(EXCLUDED, rows=len(loose))
        elif len(customers) > 1 or _answers_another(turns, customers, roles):
            problem = "another or an unnamed customer shares this conversation's id, and this turn may answer either"
            yield from (Dropped(MALFORMED, turn.line, problem, turn.file) for turn in loose)
        else:
            own[min(filter(None, staying))] += loose
    if ownerless:
        yield Dropped(NO_OWNER, rows=ownerless)
    for name, rows in own.items():
        if name in erased:
            yield Record(name, "", rows=len(rows))  # for `packed` to count as excluded
        else:
            yield from _conversation(name, rows, roles)


def _answers_another(turns: list[Turn], customers: Set[str | None], roles: Roles) -> bool:
    """Where agents' rows carry the customer's id, another id is another customer's, unless it is such as `system`."""
    others = {turn.speaker for turn in turns} - customers
    return any(name and _USUAL_ROLES.is_customer(name) is not False for name in others) and any(
        turn.speaker in customers and roles.name(turn.role) not in (CUSTOMER, "system") for turn in turns
    )


def _refuse_unknown_roles(turns: list[Turn], roles: Roles) -> None:
    if doubtful := [turn for turn in turns if turn.speaker and roles.is_customer(turn.role) is None]:
        turn = min(doubtful, key=lambda turn: turn[:2])
        raise DataError(
            f"{turn.file}, line {turn.line}: cannot tell whether the role {quoted(turn.role)} is the customer's. "
            "Name the customer's role with --customer-role."
        )


def _second_customer(turns: list[Turn]) -> DataError:
    """Dropping the conversation would let one user take away the data of any number of others."""
    first, *rest = sorted(turns, key=lambda turn: turn[:2])
    second = next(turn for turn in rest if turn.speaker != first.speaker)
    return DataError(
        f"{second.file}, line {second.line}: this conversation has a second customer (the first is in {first.file}, "
        f"line {first.line}), so the agents' turns have no one owner. Give each customer's conversation its own id, "
        "put on every row the id of the customer whom it belongs to, or remove the conversation."
    )


def _conversation(customer: str | None, turns: list[Turn], roles: Roles) -> Iterator[Record | Dropped]:
    if isinstance(notes := _notes(turns), Dropped):
        yield notes
        return
    spoken = [turn for turn in turns if turn.text]
    distinct = {(turn.position, roles.name(turn.role) or "unknown", turn.text) for turn in spoken}
    if len(distinct) > 2 and len({position for position, _, _ in distinct}) == 1:
        first = min(turns, key=lambda turn: turn[:2])
        problem = "all turns of this conversation have one number or time; name a finer one with --order-field"
        yield Dropped(MALFORMED, first.line, problem, first.file, len(turns))
        return
    # The order of the rows must not matter, so at one position the customer comes first.
    ordered = sorted(distinct, key=lambda turn: (turn[0], turn[1] != CUSTOMER, turn[1:]))
    for reason, rows in ((EMPTY, len(turns) - len(spoken)), (DUPLICATE, len(spoken) - len(distinct))):
        if rows:
            yield Dropped(reason, rows=rows)
    if ordered:
        # Dated by its end, so that nothing said after a split's date is trained on.
        date = max((turn.date for turn in turns if turn.date), default=None)
        yield with_notes(chat(customer, (turn[1:] for turn in ordered), date), notes)._replace(rows=len(ordered))


def _notes(turns: list[Turn]) -> dict[str, str] | Dropped:
    """A label or a kept field belongs to the conversation, and may stand on any of its rows."""
    notes: dict[str, str] = {}
    for turn in sorted((turn for turn in turns if turn.notes), key=lambda turn: turn[:2]):
        for purpose, value in (turn.notes or {}).items():
            if value and notes.get(purpose) not in (None, "", value):
                problem = f"the rows of this conversation differ in their {quoted(purpose.removeprefix(KEPT))}"
                return Dropped(MALFORMED, turn.line, problem, turn.file, len(turns))
            notes[purpose] = value or notes.get(purpose, "")
    return notes
