"""Removes from a mail's text what its sender quoted or forwarded, since that belongs to another user.

Where it is in doubt, it removes. Losing a sender's words costs a little data, while keeping someone else's words as
the sender's leaves them outside their author's privacy guarantee.

- A line that starts with `>` is removed, with those below it up to a blank line.
- An attribution, such as "On Monday, Ann wrote:", is removed. Unless `>` lines follow, so is the rest of the message.
- A banner, such as "-----Original Message-----", or a block of copied headers ends the sender's text.
"""

import re
import unicodedata

from pipelines.sources.email.attributions import MAX_LINES, count_attribution_lines, count_run_on_lines
from pipelines.sources.email.copies import QUOTED_LINE, find_copied_message

SEPARATOR_CHARACTERS = " \t\xa0-_=*"  # a line of only these is blank, or a horizontal rule
# Programs put these marks of direction and width around names and dates, and they would hide a marker.
_INVISIBLE = re.compile("[\u061c\u200b\u200e\u200f\u202a-\u202e\u2066-\u2069\ufeff]")
_UNUSUAL_SPACE = re.compile("[\xa0\u2000-\u200a\u202f\u205f\u3000]")  # as French puts before a colon


def remove_quotations(text: str, subject: str = "") -> str:
    """Returns the lines above any copied message, without quoted lines and the attributions that introduce them."""
    written = text.split("\n")
    lines = _plain_spelling(text).split("\n")
    kept: list[str] = []
    paragraph: list[str] = []  # the last of the lines that were kept since a blank or a quoted one
    in_quote = False
    for index in range(find_copied_message(lines, subject)):
        line = lines[index]
        if not line.strip():
            in_quote = False
            paragraph = []
            if kept and kept[-1]:  # of several blank lines, one is kept
                kept.append("")
            continue
        # Mail programs wrap a long quoted line without marking its tail, so a quote runs to a blank line.
        in_quote = in_quote or bool(QUOTED_LINE.match(line))
        if in_quote:
            continue
        kept.append(written[index].rstrip())
        paragraph = [*paragraph[-MAX_LINES:], line]
        before_marked_quote = bool(QUOTED_LINE.match(_next_nonblank_line(lines, index)))
        next_line = lines[index + 1] if index + 1 < len(lines) else ""
        if count := count_attribution_lines(paragraph, next_line, before_marked_quote):
            del kept[-count:]
            paragraph = []
            if not before_marked_quote:
                break  # nothing marks where this quotation ends
        elif count := count_run_on_lines(paragraph):
            del kept[-count:]
            break
    while kept and not kept[-1].strip(SEPARATOR_CHARACTERS):
        kept.pop()
    return "\n".join(kept).strip()


def _plain_spelling(text: str) -> str:
    """Returns the text as markers are sought in it: with one kind of space, one form of each letter, and no marks."""
    return unicodedata.normalize("NFC", _UNUSUAL_SPACE.sub(" ", _INVISIBLE.sub("", text)))


def _next_nonblank_line(lines: list[str], index: int) -> str:
    return next((lines[later] for later in range(index + 1, len(lines)) if lines[later].strip()), "")
