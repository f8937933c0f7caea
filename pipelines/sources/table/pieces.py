"""Cuts a long document into pieces that, laid end to end, are the document."""

import re
from collections.abc import Iterator

# Where to cut, the best place first. Each pattern matches up to the last such place.
_BREAK_PATTERNS = (
    re.compile(r".*\n\n", re.DOTALL),  # the end of a paragraph
    re.compile(r""".*(?:[.!?]["'”’)]?\s|[。！？])""", re.DOTALL),  # of a sentence
    re.compile(r".*\n", re.DOTALL),  # of a line
    re.compile(r".*\s", re.DOTALL),  # of a word
)


def cut_into_pieces(text: str, max_chars: int) -> Iterator[str]:
    """Yields the text in pieces of at most `max_chars` characters. All but the last have more than half as many."""
    start = 0
    while len(text) - start > max_chars:
        end = _find_break(text, start + max_chars // 2, start + max_chars)
        yield text[start:end]
        start = end
    yield text[start:]


def _find_break(text: str, earliest: int, latest: int) -> int:
    """Returns the best place to cut after `earliest` and up to `latest`, or `latest` if no word ends there."""
    for pattern in _BREAK_PATTERNS:
        if match := pattern.match(text, earliest, latest):
            return match.end()
    return latest
