"""Cuts a long conversation down to the part that one window can hold, before a template prints it.

The part keeps what templates look at from afar: the system turn, the tools and documents, and whether the user speaks
again. Each cut depends on that conversation alone.
"""

import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from pipelines.dataset import Example, Message, ToolCall
from trainer.data.long_records import whole_characters
from trainer.models.chat_template import ASSISTANT, SYSTEM, TOOL, USER

Item = TypeVar("Item")

_MAX_NAME_CHARACTERS = 1024
_MAX_KEYS = 16
# These stand for the turns that are left out. They lie where no window reaches.
_ELIDED = "..."
_ELIDED_QUESTION = Message(USER, _ELIDED)
ELIDED_REPLY = Message(ASSISTANT, _ELIDED)


def character_count(example: Example) -> int:
    """Returns about how many characters a conversation has, with its calls, tools and documents."""
    objects = [*(example.tools or ()), *(example.documents or ())]
    return sum(_turn_size(turn) + 1 for turn in example.messages or ()) + sum(map(_size, objects))


def around_response(example: Example, position: int, window_length: int) -> tuple[Example, int]:
    """Returns enough for a window on the assistant's turn at `position`, and how many of its turns precede that one."""
    turns = example.messages or ()
    ending = ending_of(example._replace(messages=turns[:position]), window_length)
    before = ending.messages or ()
    onward = _first_turns(turns[position:], window_length)
    outline = _outline(onward[-1], turns[position + len(onward) :])
    return ending._replace(messages=(*before, *onward, *outline)), sum(turn.role == ASSISTANT for turn in before)


def ending_of(example: Example, window_length: int) -> Example:
    """Returns enough of the end of a conversation to fill a window. A short one is returned whole."""
    budget = whole_characters(window_length) // 2
    turns = example.messages or ()
    system = [_with_both_ends(turn, budget) for turn in turns[:1] if turn.role == SYSTEM]
    return Example(
        "",
        messages=(*system, *_last_turns(turns[len(system) :], window_length)),
        tools=_last_objects(example.tools or (), budget),
        documents=_last_objects(example.documents or (), budget),
    )


def _first_turns(turns: Sequence[Message], window_length: int) -> list[Message]:
    characters_left = whole_characters(window_length) // 2
    kept: list[Message] = []
    for turn in turns[: window_length + 1]:
        if characters_left <= 0:
            break
        kept.append(_cut_turn(turn, characters_left, keep_end=False))
        characters_left -= _turn_size(turn)
    return kept


def _last_turns(turns: Sequence[Message], window_length: int) -> list[Message]:
    characters_left = whole_characters(window_length) // 2
    kept: list[Message] = []
    for turn in reversed(turns):
        is_full = characters_left <= 0 or len(kept) > window_length
        # A template may refuse a result without its call.
        if is_full and (kept[-1].role != TOOL or len(kept) > 2 * window_length):
            # Many templates need the user to speak first.
            return [*([] if kept[-1].role == USER else [_ELIDED_QUESTION]), *reversed(kept)]
        kept.append(_cut_turn(turn, max(characters_left, 1), keep_end=True))
        characters_left -= _turn_size(turn)
    return kept[::-1]


def _outline(last_kept: Message, later_turns: Sequence[Message]) -> list[Message]:
    """Returns the fewest turns that tell a template whether the user speaks again, in an order that it takes."""
    if not any(turn.role == USER for turn in later_turns):
        return []
    results = itertools.takewhile(lambda turn: turn.role == TOOL, later_turns[: len(last_kept.tool_calls)])
    outline = [_cut_turn(turn, 1, keep_end=False) for turn in results]
    if outline or last_kept.role != ASSISTANT:
        outline.append(ELIDED_REPLY)
    return [*outline, _ELIDED_QUESTION]


def _with_both_ends(turn: Message, budget: int) -> Message:
    """Returns the turn without the middle of a long content. A switch such as /no_think stands at one of its ends."""
    content = turn.content
    return turn if len(content) <= 2 * budget else Message(turn.role, content[:budget] + content[-budget:])


def _cut_turn(turn: Message, budget: int, keep_end: bool) -> Message:
    """Returns about `budget` characters of the start or the end of the turn's content, and as many of its calls."""
    if _turn_size(turn) <= budget:
        return turn
    calls = [
        ToolCall(_short(call.name), _cut(call.arguments, budget, keep_end), call.id and _short(call.id))
        for call in _items_within(turn.tool_calls, budget, keep_end)
    ]
    call_id, name = turn.tool_call_id and _short(turn.tool_call_id), turn.name and _short(turn.name)
    return Message(turn.role, _cut(turn.content, budget, keep_end), tool_calls=calls, tool_call_id=call_id, name=name)


def _short(name: str) -> str:
    return name[:_MAX_NAME_CHARACTERS]


def _last_objects(objects: Sequence[Mapping[str, Any]], budget: int) -> list[Mapping[str, Any]]:
    """Returns the last tools or documents. One that is too large keeps the keys that a template needs."""
    return [_cut_values(one, budget) for one in _items_within(objects, budget, keep_end=True)]


def _cut_values(members: Mapping[str, Any], budget: int, is_function: bool = False) -> Mapping[str, Any]:
    if _size(members) <= budget:
        return members
    kept = {}
    for key, value in itertools.islice(members.items(), _MAX_KEYS):
        holds_function = key == "function" and isinstance(value, dict) and not is_function
        kept[_short(key)] = _cut_values(value, budget, True) if holds_function else _cut(value, budget, keep_end=True)
    return kept


def _cut(value: Any, budget: int, keep_end: bool) -> Any:
    """Returns about `budget` characters of the start or the end of a JSON value, as a value of the same kind."""
    if isinstance(value, str):
        return value[-budget:] if keep_end else value[:budget]
    if isinstance(value, Mapping):
        pairs = _items_within(list(value.items()), budget, keep_end)
        return {_short(key): _cut(item, budget, keep_end) for key, item in pairs}
    if isinstance(value, list | tuple):
        return [_cut(item, budget, keep_end) for item in _items_within(value, budget, keep_end)]
    return value


def _items_within(items: Sequence[Item], budget: int, keep_end: bool) -> list[Item]:
    """Returns the first or the last items, up to and with the one that uses up the budget."""
    kept = []
    for item in reversed(items) if keep_end else items:
        if budget <= 0:
            break
        kept.append(item)
        budget -= _size(item) + 1
    return kept[::-1] if keep_end else kept


def _turn_size(turn: Message) -> int:
    has_extras = turn.tool_calls or turn.tool_call_id or turn.name
    return len(turn.content) + (_size([turn.tool_calls, turn.tool_call_id, turn.name]) if has_extras else 0)


def _size(value: object) -> int:
    """Returns about how many characters a JSON value takes."""
    return len(json.dumps(value, ensure_ascii=False, default=dict))
