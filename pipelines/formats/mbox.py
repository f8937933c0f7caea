"""Cuts an mbox file into its messages."""

import re
from collections.abc import Iterator

from pipelines.formats.spans import FileSpan, read_segments

MAX_MESSAGE_SIZE = 256 << 20  # attachments included; Exchange allows 150 MB

# Each message starts with an envelope line, "From <sender> <date>". Not every program escapes a "From " that starts
# a line of text, so a line counts only if it holds a time and a year, or a single word, and a header follows it.
_SEPARATOR = re.compile(
    rb"[\r\n]From (?=(?:[^\r\n]{0,400}\d:\d\d[^\r\n]{0,20} \d{4}[^\r\n]{0,80}|\S{0,400} ?)(?:\r\n?|\n)[!-9;-~]{1,99}:)"
)
_ENVELOPE = re.compile(rb"(?:\xef\xbb\xbf)?\s*From (?! *:)[^\r\n]*")
_FROM_ESCAPE = re.compile(rb"^>(?=>*From )", re.MULTILINE)


def is_mbox(start: bytes) -> bool:
    """Returns whether a file that starts with these bytes is an mbox, which opens with an envelope line."""
    return _ENVELOPE.match(start) is not None


def read_messages(span: FileSpan) -> Iterator[tuple[int, bytes]]:
    """Yields each message in the span with the line on which it starts.

    The envelope line is removed, and so is the ">" that escapes a "From " at the start of a line.
    """
    for line, segment, _ in read_segments(span, _SEPARATOR, MAX_MESSAGE_SIZE):
        if envelope := _ENVELOPE.match(segment):
            envelope_line = line + envelope[0].count(b"\n")
            yield envelope_line, _FROM_ESCAPE.sub(b"", segment[envelope.end() :])
