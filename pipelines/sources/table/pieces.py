"""Cuts a long document into pieces that, laid end to end, are the document."""

import re
from collections.abc import Iterator

# The last end of a paragraph, or else of a sentence, of a line or of a word.
_BREAKS = [re.compile(f".*(?:{end})", re.DOTALL) for end in (r"\n\n", r"""[.!?]["'”’)]?\s|[。！？]""", r"\n", r"\s")]


def cut_into_pieces(text: str, limit: int) -> Iterator[str]:
    """Each piece has at most `limit` characters and, but for the last, more than half as many."""
    start = 0
    while len(text) - start > limit:
        breaks = (pattern.match(text, start + limit // 2, start + limit) for pattern in _BREAKS)
        end = next((found.end() for found in breaks if found), start + limit)
        yield text[start:end]
        start = end
    yield text[start:]
