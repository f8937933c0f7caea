"""Cuts a long record down to the part around one window, before it is tokenized.

Tokenizing takes about a hundred times a text's size in memory. With this, a step's time and memory follow the window,
and not the record. Each cut depends on that record alone.
"""

import math
from collections.abc import Sequence

from pipelines.dataset import Message
from trainer.models.chat_template import USER

_MIN_WHOLE_CHARACTERS = 16_384
USUAL_CHARACTERS_PER_TOKEN = 4
# Even half of this many characters for each token fills a window several times over.
_AMPLE_CHARACTERS_PER_TOKEN = 32


def whole_characters(window_length: int) -> int:
    """Returns the most characters of one record that are tokenized at once, for windows of this many tokens."""
    return max(_MIN_WHOLE_CHARACTERS, _AMPLE_CHARACTERS_PER_TOKEN * window_length)


def piece_count(text: str, max_characters: int) -> int:
    """Returns the number of equal pieces, of at most `max_characters`, that make up the text."""
    return max(1, math.ceil(len(text) / max_characters))


def piece_of(text: str, number: int, count: int) -> str:
    """Returns one of the `count` equal pieces that make up the text."""
    return text[len(text) * number // count : len(text) * (number + 1) // count]


def first_turns(turns: Sequence[Message], window_length: int) -> list[Message]:
    """Returns enough of the start of a conversation to fill a window. A short one is returned whole."""
    characters_left = whole_characters(window_length) // 2
    kept: list[Message] = []
    for role, content in turns[: window_length + 1]:
        if characters_left <= 0:
            break
        kept.append(Message(role, content[:characters_left]))
        characters_left -= len(content)
    return kept


def last_turns(turns: Sequence[Message], window_length: int) -> list[Message]:
    """Returns enough of the end of a conversation to fill a window. A short one is returned whole."""
    characters_left = whole_characters(window_length) // 2
    kept: list[Message] = []
    for role, content in reversed(turns):
        if characters_left <= 0 or len(kept) > window_length:
            # Many templates need the user to speak first. This turn lies too far back for any window to hold it.
            return [*([] if kept[-1].role == USER else [Message(USER, "...")]), *reversed(kept)]
        kept.append(Message(role, content[-characters_left:]))
        characters_left -= len(content)
    return kept[::-1]
