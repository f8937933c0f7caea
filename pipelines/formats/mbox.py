"""Cuts an mbox file into its messages."""

import re
from collections.abc import Iterator

from pipelines.formats.spans import FileSpan, pieces

MAX_MESSAGE_SIZE = 256 << 20  # attachments included; Exchange allows 150 MB

# Not every program escapes a "From " that starts a line of text, so a header must follow the line,
# and the line must hold a time and a year, or a single word.
_SEPARATOR = re.compile(
    rb"[\r\n]From (?=(?:[^\r\n]{0,400}\d:\d\d[^\r\n]{0,20} \d{4}[^\r\n]{0,80}|\S{0,400} ?)(?:\r\n?|\n)[!-9;-~]{1,99}:)"
)
_ENVELOPE = re.compile(rb"(?:\xef\xbb\xbf)?\s*From (?! *:)[^\r\n]*")
_ESCAPED = re.compile(rb"^>(?=>*From )", re.MULTILINE)


def is_mbox(start: bytes) -> bool:
    return _ENVELOPE.match(start) is not None


def read_messages(span: FileSpan) -> Iterator[tuple[int, bytes]]:
    """Each message with the line on which it starts."""
    for line, piece, _ in pieces(span, _SEPARATOR, MAX_MESSAGE_SIZE):
        if envelope := _ENVELOPE.match(piece):
            yield line + envelope[0].count(b"\n"), _ESCAPED.sub(b"", piece[envelope.end() :])
