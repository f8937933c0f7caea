"""Finds attributions: the lines such as "On Monday, Ann wrote:" with which a mail program introduces a quotation.

Most are known by their shape, an address with a date, in any language. A list of verbs covers those that lack one.
"""

import re
from collections.abc import Sequence

from pipelines.sources.email.signs import ADDRESS, BRACKETED_ADDRESS, DATE, TIME, has_date_and_time

MAX_LINES = 4  # that one attribution is wrapped over
_MAX_LENGTH = 400
_MAX_VERB_LENGTH = 12
_MIN_WRAP_WIDTH = 40  # no program wraps at a narrower width
_VERB = (
    r"(?:\b(?:wrote|writes|schrieb|geschrieben|a écrit|escribió|ha scritto|escreveu|schreef|geschreven|skrev"
    r"|kirjoitti|napisał(?:a|\(a\))?|pisze|nap[ií]?sal(?:a|\(a\))?|írta|a scris|yazdı|έγραψε|написала?(?:\(а\))?|пишет)"
    r"|写道|寫道|작성)"
)
_HAS_VERB = re.compile(rf"{_VERB}(?!\w)", re.IGNORECASE)
_ENDS_IN_VERB = re.compile(rf"{_VERB}$", re.IGNORECASE)
_ENOUGH_ALONE = re.compile(
    rf"{_VERB}(?: [^:]{{0,120}}[>)])?\s?[:：]$"
    r"|^(?:am|op|den) [^\d]*\d.* (?:schrieb|schreef|skrev) .*:$"
    r"|^quoting [^@]*@.*:$"
    r"|^\d{4}[/年-]\d\d?[/月-]\d.*<\S+@\S+>:?$",  # an early Gmail's has neither a verb nor a colon
    re.IGNORECASE,
)
# Where an attribution may end although the line goes on, since phones run the quotation on in the same line.
_END_WITHIN_LINE = re.compile(rf"(?:{_VERB}\s?|[\w>]>[^:<>]{{0,30}}(?<!\d))[:：]", re.IGNORECASE)
_USUAL_OPENING = re.compile(r"(?:On|At|In a message|Am|Le|El|Il|Em|Op|Den) .*\d")
_STARTS_MIDWAY = re.compile(rf"[<\[(>:]|[^\s@]{{1,80}}@|{_VERB}", re.IGNORECASE)
# A shorter word before a full stop may be an abbreviation.
_SENTENCE_END = re.compile(r"(?:[^\W\d]{4}\.|[!?。])(?: |$)")


def count_attribution_lines(paragraph: Sequence[str], next_line: str, before_marked_quote: bool) -> int:
    """Returns how many of the paragraph's last lines are an attribution, or 0 if none ends there.

    `paragraph` runs up to the line in question, and `next_line` is the one right below. Less is asked of a line
    `before_marked_quote`, since a mistake there costs only that line, and not the rest of the message.
    """
    if len(paragraph[-1]) > _MAX_LENGTH:
        return 0
    unwrapped = _unwrap(paragraph)
    for count, text in enumerate(unwrapped, 1):
        stands_alone = count == len(paragraph) and not next_line.strip()
        if _is_attribution(text, stands_alone, before_marked_quote):
            return _count_whole(unwrapped, count)
    return 0


def count_run_on_lines(paragraph: Sequence[str]) -> int:
    """Returns the same for an attribution anywhere in the last line, however long. The quotation starts right after."""
    line = paragraph[-1]
    if (":" not in line and "：" not in line) or not _has_two_signs(" ".join(paragraph[-MAX_LINES:])):
        return 0
    for end in _END_WITHIN_LINE.finditer(line):
        start = max(end.end() - _MAX_LENGTH, 0)
        unwrapped = _unwrap([*paragraph[:-1], line[start : end.end()]])
        for count, text in enumerate(unwrapped, 1):
            if _has_two_signs(text):
                return _count_whole(unwrapped, count)
    return 0


def _has_two_signs(text: str) -> bool:
    """Returns whether the text holds two of these: a verb such as "wrote", an address in brackets, and a dated time."""
    return sum(map(bool, [_HAS_VERB.search(text), BRACKETED_ADDRESS.search(text), has_date_and_time(text)])) >= 2


def ends_in_verb(text: str) -> bool:
    """Returns whether the text ends in "wrote", in one of the languages listed."""
    return bool(_ENDS_IN_VERB.search(text, max(len(text) - _MAX_VERB_LENGTH, 0)))


def _is_attribution(text: str, stands_alone: bool, before_marked_quote: bool) -> bool:
    """Returns whether the text, on one line, is an attribution. One that `stands_alone` is a whole paragraph."""
    if text.endswith((":", "：")):
        return bool(_ENOUGH_ALONE.search(text)) or _has_signs_before_colon(text, before_marked_quote)
    if ends_in_verb(text):
        return before_marked_quote or bool(ADDRESS.search(text)) or has_date_and_time(text)
    if not BRACKETED_ADDRESS.search(text):
        return False
    is_set_apart = (stands_alone or before_marked_quote) and not text.endswith((".", "!", "?", "。"))
    return bool(_ENOUGH_ALONE.search(text)) or (is_set_apart and has_date_and_time(text))


def _has_signs_before_colon(text: str, before_marked_quote: bool) -> bool:
    """Returns whether a text that ends in a colon says who wrote, and when, as a program would."""
    if before_marked_quote:
        return bool(ADDRESS.search(text)) or has_date_and_time(text)
    if BRACKETED_ADDRESS.search(text):
        return any(sign.search(text) for sign in (DATE, TIME, _HAS_VERB))
    is_by_someone = _HAS_VERB.search(text) or (ADDRESS.search(text) and not _SENTENCE_END.search(text))
    return bool(is_by_someone) and has_date_and_time(text)


def _unwrap(paragraph: Sequence[str]) -> list[str]:
    """Returns the last line, then the last two joined, and so on for as long as they may be one wrapped line."""
    unwrapped = [paragraph[-1].strip()]
    lines = [line.strip() for line in paragraph[-MAX_LINES:]]
    for index in reversed(range(len(lines) - 1)):
        line, below = lines[index], unwrapped[-1]
        goes_on = below[0].islower() or below[0].isdigit()  # as after an abbreviated month
        if len(line) + len(below) > _MAX_LENGTH or (_SENTENCE_END.search(line[-5:]) and not goes_on):
            break
        is_full = len(line) + len(below.partition(" ")[0]) >= _MIN_WRAP_WIDTH
        follows_opening = any(_USUAL_OPENING.match(above) for above in lines[: index + 1])
        if not (is_full or follows_opening or line.endswith("<") or below.startswith("<")):
            break
        unwrapped.append(f"{line} {below}")
    return unwrapped


def _count_whole(unwrapped: Sequence[str], at_least: int) -> int:
    """Returns the lines of the whole attribution, of which the last `at_least` were enough to recognise it.

    The sender's own words may stand right above it, so a line is taken only for what the attribution still lacks.
    """
    candidates = list(enumerate(unwrapped, 1))[at_least - 1 :]
    for count, text in candidates:
        if _USUAL_OPENING.match(text):
            return count
    all_signs = _signs_in(unwrapped[-1])
    whole = (count for count, text in candidates if _signs_in(text) == all_signs and not _STARTS_MIDWAY.match(text))
    return next(whole, len(unwrapped))


def _signs_in(text: str) -> list[bool]:
    return [bool(sign.search(text)) for sign in (ADDRESS, DATE, TIME)]
