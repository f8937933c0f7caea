"""Cuts a long record down to the part around one window, before it is tokenized.

Tokenizing takes about a hundred times a text's size in memory. With this, a step's time and memory follow the window,
and not the record. Each cut depends on that record alone.
"""

import math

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
