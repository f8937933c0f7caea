"""Removes from a mail's text what its sender quoted or forwarded, since that belongs to another user.

A doubt is settled by removing: losing a sender's words costs a little data, while keeping someone
else's puts them outside their own guarantee.
"""

import re

_BANNERS = (
    "original message|original appointment|reply separator|reply message"
    "|forwarded by|forwarded message|message forwarded"
    "|ursprüngliche nachricht|weitergeleitete nachricht|message d'origine|message transféré|mensaje original"
    "|mensaje reenviado|messaggio originale|messaggio inoltrato|mensagem original|mensagem encaminhada"
    "|oorspronkelijk bericht|doorgestuurd bericht|исходное сообщение|пересылаемое сообщение|原始邮件"
)
_BANNER = re.compile(
    rf"[-_=*]{{2}}\s{{0,9}}(?:begin |start of )?(?:{_BANNERS})"
    rf"|^\s*(?:(?:begin )?(?:{_BANNERS})|anfang der weitergeleiteten \S+|début du message réexpédié ?"
    r"|inicio del mensaje reenviado):\s*$"
    r"|@[^\s@<>]{1,200}>\s{0,9}wrote:\s{0,9}\S"  # phones run the quotation on in the same line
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
_HEADER = re.compile(
    r"[\s*]{0,99}(?:" + "|".join(f"(?P<{kind}>{names})" for kind, names in _HEADER_NAMES.items()) + r")\*? ?[:：]",
    re.IGNORECASE,
)
_HEADERS_WITHIN_LINES = 4  # of each other, not counting blank lines and lists of addresses
_STAMP = re.compile(r"\d{1,4}[/.-]\d\d?[/.-]\d{2,4},? +\d\d?:\d\d(?::\d\d)?(?: ?[AP]M)?(?: [A-Z]{3,4})?\s*$")
_ON_BEHALF = re.compile(r"\s*(?:sent by:|please respond to)", re.IGNORECASE)
_WROTE = re.compile(
    r"\b(?:wrote|writes|schrieb|a écrit|escribió|ha scritto|escreveu|schreef|skrev|napisał(?:a|\(a\))?"
    r"|написала?(?:\(а\))?)"
    r"(?: [^:]{0,120}[>)])? ?:\s*$|^\s*(?:am|op|den) .*\d.* (?:schrieb|schreef|skrev) .*:\s*$"
    r"|^\s*quoting .*@.*:\s*$|^\d{4}[/年-]\d\d?[/月-]\d.*<\S+@\S+>:?\s*$|写道[:：]\s*$"
    r"|\d:\d\d[^<>]*<[^\s<>@]+@[^\s<>]+>:\s*$",  # in several languages Gmail writes no verb
    re.IGNORECASE,
)
_WROTE_OPENING = re.compile(r"\s*(?:On|At|In a message|Am|Le|El|Il|Em|Op|Den) .*\d")
_LONGEST_ATTRIBUTION = 400
_QUOTED = re.compile(r"\s*>")
_RULE = " \t\xa0-_=*"


def own_text(text: str) -> str:
    """The lines above any copied message, without those that are quoted."""
    lines = text.split("\n")
    copy = _start_of_copy(lines)
    kept: list[str] = []
    in_quote = False
    for number, line in enumerate(lines[:copy]):
        # Mail programs wrap a long quoted line without marking its tail, so a quote runs to a blank line.
        in_quote = bool(_QUOTED.match(line) or (in_quote and line.strip()))
        if in_quote:
            continue
        if len(line) <= _LONGEST_ATTRIBUTION and _WROTE.search(line):
            _drop_opening(kept, line)
            if not _QUOTED.match(_next_text(lines, number)):
                break  # nothing marks where this quotation ends
        elif line.strip() or (kept and kept[-1]):
            kept.append(line.rstrip())
    while kept and not kept[-1].strip(_RULE):
        kept.pop()
    return "\n".join(kept).strip()


def _next_text(lines: list[str], number: int) -> str:
    return next((lines[later] for later in range(number + 1, len(lines)) if lines[later].strip()), "")


def _drop_opening(kept: list[str], last_line: str) -> None:
    """ "On Monday, Ann <ann@example.com> wrote:" may be wrapped over three lines."""
    if _WROTE_OPENING.match(last_line):
        return
    for back in range(1, min(len(kept), 2) + 1):
        if not kept[-back]:
            return
        if _WROTE_OPENING.match(kept[-back]):
            del kept[-back:]
            return


def _start_of_copy(lines: list[str]) -> int:
    """The line at which a banner or a block of headers opens another message, which then runs to the end."""
    first, kinds, gap = 0, set[str | None](), 0
    for number, line in enumerate(lines):
        if not line.strip():
            continue
        if _BANNER.search(line) and not (_QUOTED.match(line) and not line.rstrip().endswith(">>>")):
            return first if "from" in kinds else number
        if header := _HEADER.match(line):
            first = first if kinds else number
            kinds.add(header.lastgroup)
            gap = 0
            # "Date:" with "Subject:" may be the sender's own notice of a meeting.
            if (len(kinds) > 1 and kinds & {"from", "to"}) or (kinds == {"from"} and _names_a_sender(line)):
                return _start_of_attribution(lines, first)
            if "to" in kinds and (start := _start_of_attribution(lines, first)) < first:
                return start
        elif kinds and "@" not in line and "/" not in line and (gap := gap + 1) >= _HEADERS_WITHIN_LINES:
            kinds.clear()
    return len(lines)


def _names_a_sender(line: str) -> bool:
    return "@" in line or _STAMP.search(line[-_LONGEST_ATTRIBUTION:]) is not None


def _start_of_attribution(lines: list[str], headers: int) -> int:
    """Lotus Notes writes the author's name and the time above the headers, on one line or on several."""
    above = [number for number in range(headers - 1, max(headers - 16, -1), -1) if lines[number].strip()]
    if above and _ON_BEHALF.match(lines[above[0]]):
        headers = above[0]
    above = [number for number in above if not _ON_BEHALF.match(lines[number])]
    nearest, second, *_ = [lines[number].strip()[-_LONGEST_ATTRIBUTION:] for number in above] + ["", ""]
    if stamp := _STAMP.search(nearest):
        return above[1] if second and stamp.start() == 0 else above[0]
    return above[1] if _STAMP.search(f"{second} {nearest}") else headers
