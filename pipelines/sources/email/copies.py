"""Finds where a whole message that was copied into a mail starts: at a banner, or at a block of its headers."""

import re

from pipelines.sources.email.attributions import ends_in_verb
from pipelines.sources.email.header_blocks import find_header_block, include_banner
from pipelines.sources.email.signs import ADDRESS, DATE, TIME

QUOTED_LINE = re.compile(r"\s*>")
_MAX_LINE_LENGTH = 400  # that is searched for a name and a time
_BANNER_PHRASES = (
    "original message|original appointment|reply separator|reply message"
    "|forwarded by|forwarded message|message forwarded"
    "|ursprüngliche nachricht|weitergeleitete nachricht|message d'origine|message transféré|mensaje original"
    "|mensaje reenviado|messaggio originale|messaggio inoltrato|mensagem original|mensagem encaminhada"
    "|oorspronkelijk bericht|doorgestuurd bericht|исходное сообщение|пересылаемое сообщение|原始邮件"
)
# A line that announces a copied message, such as "-----Original Message-----".
_BANNER = re.compile(
    rf"[-_=*]{{2}}\s{{0,9}}(?:begin |start of )?(?:{_BANNER_PHRASES})"
    rf"|^\s*(?:(?:begin )?(?:{_BANNER_PHRASES})|anfang der weitergeleiteten \S+|début du message réexpédié ?"
    r"|inicio del mensaje reenviado):\s*$"
    r"|^\s*>>> .{1,300}\d.{0,9} >>>\s*$",  # GroupWise
    re.IGNORECASE,
)
_HEADER_NAMES = {
    "from": "from|von|de|da|van|från|от|от кого|发件人",
    "to": "to|an|à|para|a|aan|till|кому|收件人",
    "cc": "cc|kopie|копия|抄送",
    "date": "date|sent|datum|gesendet|envoyé|enviado|enviado el|fecha|inviato|verzonden|skickat|отправлено|发送时间",
    "subject": "subject|betreff|objet|asunto|oggetto|assunto|onderwerp|ämne|тема|主题",
    "transport": "received|return-path|message-id|reply-to",
}
# A header line of a copied message. The group that matches is named after the header's kind.
_HEADER = re.compile(
    r"[\s*]{0,99}(?:" + "|".join(f"(?P<{kind}>{names})" for kind, names in _HEADER_NAMES.items()) + r")\*? ?[:：]",
    re.IGNORECASE,
)
# This many other lines end a block of headers. Blank lines and lists of addresses do not count.
_LINES_ENDING_HEADERS = 4
_MAX_LINES_ABOVE_HEADERS = 15  # searched for the author's name and the time
# A date and a time at the end of a line.
_TIMESTAMP = re.compile(r"\d{1,4}[/.-]\d\d?[/.-]\d{2,4},? +\d\d?:\d\d(?::\d\d)?(?: ?[AP]M)?(?: [A-Z]{3,4})?\s*$")
_ON_BEHALF = re.compile(r"\s*(?:sent by:|please respond to)", re.IGNORECASE)
# Words between two rules, as in Zoho's "---- On Monday, Ann wrote ----". The quotation may follow in the same line.
_FRAMED = re.compile(r"(?<!-)-{3,}+\s*+(\w.{0,300}?)\s?-{3,}", re.DOTALL)


def find_copied_message(lines: list[str], subject: str) -> int:
    """Returns the index of the line at which another message starts, or `len(lines)`.

    The other message is taken to run to the end of the text. `subject` is that of the mail which holds the lines.
    """
    start = min(_find_known_marker(lines), _find_framed_attribution(lines), find_header_block(lines, subject))
    return start if start == len(lines) else include_banner(lines, start)


def _find_framed_attribution(lines: list[str]) -> int:
    """Returns the index of the first line that says between two rules who wrote what follows, or `len(lines)`."""
    for index, line in enumerate(lines):
        if "---" not in line or QUOTED_LINE.match(line) or not line.strip("- \t"):
            continue
        is_wrapped = line.lstrip().startswith("---") and not _FRAMED.search(line[:_MAX_LINE_LENGTH])
        text = " ".join(part[:_MAX_LINE_LENGTH] for part in lines[index : index + 3]) if is_wrapped else line
        for framed in _FRAMED.finditer(text):
            words = framed[1]
            is_dated = DATE.search(words) or TIME.search(words)
            if ends_in_verb(words.rstrip(": ")) or (is_dated and ADDRESS.search(words)):
                return index
    return len(lines)


def _find_known_marker(lines: list[str]) -> int:
    """Returns the index of the first banner or block of headers that is known by its words, or `len(lines)`."""
    block_start = 0
    header_kinds: set[str | None] = set()  # those in the current block of headers
    lines_since_header = 0
    for index, line in enumerate(lines):
        if not line.strip():
            continue
        if _BANNER.search(line) and not _is_quoted_banner(line):
            return block_start if "from" in header_kinds else index
        if header := _HEADER.match(line):
            if not header_kinds:
                block_start = index
            header_kinds.add(header.lastgroup)
            lines_since_header = 0
            if _headers_open_a_message(header_kinds, line):
                return _find_attribution_above(lines, block_start)
            if "to" in header_kinds:  # alone, it counts only under an author's name and a time
                attribution_start = _find_attribution_above(lines, block_start)
                if attribution_start < block_start:
                    return attribution_start
        elif header_kinds and "@" not in line and "/" not in line:
            lines_since_header += 1
            if lines_since_header >= _LINES_ENDING_HEADERS:
                header_kinds.clear()
    return len(lines)


def _is_quoted_banner(line: str) -> bool:
    """Returns whether a banner is itself quoted. GroupWise's starts with `>` too, but also ends in `>>>`."""
    return bool(QUOTED_LINE.match(line)) and not line.rstrip().endswith(">>>")


def _headers_open_a_message(header_kinds: set[str | None], last_line: str) -> bool:
    """Returns whether a block with these kinds of header, up to `last_line`, is enough to show a copied message.

    That takes "From:" or "To:" with another header, or a "From:" that has an address or a time. "Date:" with
    "Subject:" is not enough, since that may be the sender's own notice of a meeting.
    """
    if len(header_kinds) > 1:
        return "from" in header_kinds or "to" in header_kinds
    if "from" not in header_kinds:
        return False
    return "@" in last_line or _TIMESTAMP.search(last_line[-_MAX_LINE_LENGTH:]) is not None


def _find_attribution_above(lines: list[str], headers_start: int) -> int:
    """Returns the index at which a copied message starts, given the index of its first header.

    Lotus Notes writes the author's name and the time above the headers, on one line or on several, and may add a
    line such as "Sent by:". Without these, the message starts at its headers.
    """
    search_start = max(headers_start - _MAX_LINES_ABOVE_HEADERS, 0)
    above = [index for index in reversed(range(search_start, headers_start)) if lines[index].strip()]  # nearest first
    start = headers_start
    if above and _ON_BEHALF.match(lines[above[0]]):
        start = above[0]
    above = [index for index in above if not _ON_BEHALF.match(lines[index])]
    line_ends = [lines[index].strip()[-_MAX_LINE_LENGTH:] for index in above]
    nearest, second_nearest, *_ = [*line_ends, "", ""]
    if timestamp := _TIMESTAMP.search(nearest):
        name_is_on_line_above = second_nearest and timestamp.start() == 0
        return above[1] if name_is_on_line_above else above[0]
    if _TIMESTAMP.search(f"{second_nearest} {nearest}"):  # the time is wrapped over two lines
        return above[1]
    return start
