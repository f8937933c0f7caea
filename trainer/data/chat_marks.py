"""Marks places in a conversation before a template prints it, and finds them again in what it printed.

A mark is a run of digits, so it passes through `tojson`, `upper` and the like unchanged. Its digits come from a hash of
the conversation, so no conversation can hold one of its own marks.
"""

import hashlib
import re
from enum import IntEnum
from typing import Any, NamedTuple

from trainer.models.chat_template import ASSISTANT, SYSTEM, ChatInput

_NUMBER_DIGITS = 8


class Place(IntEnum):
    """What a mark stands at."""

    TYPED = 0  # after the first character of a special token's spelling, which the conversation holds as text
    START = 1  # of an assistant's content
    END = 2
    CALL = 3  # before the name of a tool that the assistant calls
    OTHER_START = 4  # of anyone else's content
    OTHER_END = 5


class Mark(NamedTuple):
    """A place in the printed text, as a character offset."""

    place: Place
    turn: int  # the number of the assistant's turn that it is in, or else 0
    call: int  # the number of the call in that turn, or else 0
    offset: int


class Marker:
    """Puts marks into one conversation, and takes them out of its text."""

    def __init__(self, chat: ChatInput) -> None:
        self._prefix = str(int.from_bytes(hashlib.sha256(ascii(chat).encode()).digest()[:16]))

    def mark_typed(self, value: Any, special_tokens: re.Pattern[str]) -> Any:
        """Returns a JSON value with a mark inside each special token that its strings spell, its keys included."""
        if isinstance(value, str):
            return special_tokens.sub(lambda found: found[0][0] + self._mark(Place.TYPED) + found[0][1:], value)
        if isinstance(value, list | tuple):
            return [self.mark_typed(item, special_tokens) for item in value]
        if isinstance(value, dict):
            keys = self.mark_typed(list(value), special_tokens)
            return dict(zip(keys, self.mark_typed(list(value.values()), special_tokens), strict=True))
        return value

    def mark_turns(self, chat: ChatInput, within_whitespace: bool, with_system: bool) -> ChatInput:
        """Returns the conversation with marks around each content and before each call's name.

        `within_whitespace` leaves the whitespace at a content's ends outside the marks, where a template can trim it.
        Unless `with_system`, system turns get none, since a template may cut switches such as /no_think out of those.
        """
        turns = [
            self._mark_turn(turn, number, within_whitespace) if with_system or turn["role"] != SYSTEM else turn
            for number, turn in enumerate(chat["messages"])
        ]
        return {**chat, "messages": turns}

    def read(self, marked_text: str) -> tuple[str, list[Mark]]:
        """Returns the text without its marks, and where they stood."""
        number = f"([0-9]{{{_NUMBER_DIGITS}}})"
        first, *rest = re.split(f"{self._prefix}([0-5]){number}{number}", marked_text)
        pieces, offset, marks = [first], len(first), []
        for place, turn, call, piece in zip(rest[::4], rest[1::4], rest[2::4], rest[3::4], strict=True):
            marks.append(Mark(Place(int(place)), int(turn), int(call), offset))
            pieces.append(piece)
            offset += len(piece)
        return "".join(pieces), marks

    def _mark(self, place: Place, turn: int = 0, call: int = 0) -> str:
        return f"{self._prefix}{place:d}{turn:0{_NUMBER_DIGITS}d}{call:0{_NUMBER_DIGITS}d}"

    def _mark_turn(self, turn: dict[str, Any], number: int, within_whitespace: bool) -> dict[str, Any]:
        calls = turn.get("tool_calls")
        if turn["role"] == ASSISTANT:
            # Before calls there is no mark at the end, since a template may ask whether text is left after reasoning.
            start, end = self._mark(Place.START, number), "" if calls else self._mark(Place.END, number)
        else:
            # These have no numbers, since a template may compare two turns.
            start, end = self._mark(Place.OTHER_START), self._mark(Place.OTHER_END)
        content = turn["content"]
        core = content.strip() if within_whitespace else content
        marked = dict(turn)
        if core or (turn["role"] == ASSISTANT and not calls):
            before, _, after = content.partition(core) if core else (content, "", "")
            marked["content"] = before + start + core + end + after
        if calls:
            marked["tool_calls"] = [self._mark_call(call, number, position) for position, call in enumerate(calls)]
        return marked

    def _mark_call(self, call: dict[str, Any], turn: int, position: int) -> dict[str, Any]:
        name = self._mark(Place.CALL, turn, position) + call["function"]["name"]
        return call | {"function": call["function"] | {"name": name}}
