"""Finds the headers of a copied message by their shape, whatever the language of their names.

People write lines of the form "Name: value" too, in signatures and notices of meetings. So a block of them must also
show a sign of mail: a sender's address, the time of sending, or the subject of the message that it is in.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pipelines.sources.email.signs import ADDRESS, BRACKETED_ADDRESS, DATE, has_date_and_time

_MAX_LENGTH = 400  # of a line that is looked at
_USUAL_HEADERS = 4  # the sender, the time, the recipient and the subject
_NAME = r"[^\W\d_][^\s:：\d@<>,!?*]{0,24}(?: [^\s:：\d@<>,!?*]{1,24}){0,2}"
_HEADER = re.compile(rf"[\s*]*({_NAME})\*?\s{{0,9}}[:：](?!//)[\s*]*(.*)")
# Yahoo puts the banner and all the headers on one line.
_RUN_ON_HEADERS = re.compile(
    rf"\s*(?:-{{3,}}[^-]{{3,60}}-{{3,}}\s*{_NAME} ?[:：].*@|{_NAME} ?[:：][^:<]*<[^<>@]+@[^<>]+> ?{_NAME} ?[:：].*\d)"
)
_BANNER = re.compile(r"\s*[-_=*]{3,} ?\w.{0,80}[^-_=*][-_=*]{3,}\s*")  # words between two rules
_RULE = re.compile(r"\s*[-_=]{8,}\s*")
_CONTACT_NAME = re.compile(r"mail|courriel|correo|e-?post|почта|邮箱|メール|^e$", re.IGNORECASE)
_NAME_BEFORE_ADDRESS = re.compile(r"[^@<\[]+[<\[]")
_PHONE_OR_SITE = re.compile(r"\+?(?:[ ()./-]{0,2}\d){7,}|https?://\S+|www\.\S+")
# Lotus Notes lays its headers out as a table, whose names come with no colon, each at the end of a line.
_BARE_NAME = re.compile(r"(?:^\s*|\s{3})(To|cc|Subject)\s*$")
_LINES_IN_A_TABLE = 30
_LINES_ABOVE_A_TABLE = 6  # the sender and the time, with any "Sent by" and "Please respond to"
_SUBJECT_PREFIXES = re.compile(r"(?:\s*(?:\[[^\]]{0,40}\]|[^\s:：]{1,12} ?[:：]))*\s*")  # as in "Re: [list] Fwd: "


class _Header(NamedTuple):
    line: int  # its index
    name: str
    value: str  # with any lines that it is wrapped over


def find_header_block(lines: Sequence[str], subject: str) -> int:
    """Returns the index at which the first block of a copied message's headers starts, or `len(lines)`.

    `subject` is that of the message which holds the lines.
    """
    run_on = (index for index, line in enumerate(lines) if "@" in line and _RUN_ON_HEADERS.match(line[:_MAX_LENGTH]))
    end = min(next(run_on, len(lines)), _find_table_of_headers(lines))
    for block, is_spaced in _list_blocks(lines[:end]):
        if _opens_a_message(block, is_spaced, _line_above(lines, block[0].line), subject):
            return _first_header(block, is_spaced).line
    return end


def include_banner(lines: Sequence[str], start: int) -> int:
    """Returns the index of the banner right above a copied message, in any language, or `start` if there is none."""
    for index in reversed(range(start)):
        if lines[index].strip():
            return index if _BANNER.fullmatch(lines[index][:_MAX_LENGTH]) else start
    return start


def _find_table_of_headers(lines: Sequence[str]) -> int:
    """Returns the index at which the first table of headers starts, as Lotus Notes writes one, or `len(lines)`."""
    names = [match[1] if (match := _BARE_NAME.search(line[:_MAX_LENGTH])) else None for line in lines]
    for index, name in enumerate(names):
        if name == "To" and {"cc", "Subject"} <= set(names[index : index + _LINES_IN_A_TABLE]):
            above = [line for line in range(max(0, index - _LINES_ABOVE_A_TABLE), index) if lines[line].strip()]
            if lines[index].strip() != name:  # The table is drawn in columns, and the sender's comes first.
                return above[-1] if above and above[-1] == index - 1 else index
            times = [place for place, line in enumerate(above) if has_date_and_time(lines[line][:_MAX_LENGTH])]
            return above[max(0, times[-1] - 1)] if times else index
    return len(lines)


def _first_header(block: Sequence[_Header], is_spaced: bool) -> _Header:
    """Returns where a copied message starts in its block. A spaced one may begin with the sender's own "PS: ..."."""
    has_extra_line = is_spaced and len(block) > _USUAL_HEADERS and not ADDRESS.search(block[0].value)
    return block[1] if has_extra_line and ADDRESS.search(block[1].value) else block[0]


def _line_above(lines: Sequence[str], index: int) -> str:
    return next((lines[above][:_MAX_LENGTH] for above in reversed(range(index)) if lines[above].strip()), "")


def _list_blocks(lines: Sequence[str]) -> Iterator[tuple[list[_Header], bool]]:
    """Yields each block of headers, and whether it is spaced: from HTML, each header may come as a paragraph."""
    spaced: list[_Header] = []
    spaced_end = 0
    for run, end in _list_runs(lines):
        if spaced and (len(run) > 1 or any(line.strip() for line in lines[spaced_end : run[0].line])):
            yield spaced, len(spaced) > 1
            spaced = []
        if len(run) > 1:
            yield run, False
        else:
            spaced += run
            spaced_end = end
    if spaced:
        yield spaced, len(spaced) > 1


def _list_runs(lines: Sequence[str]) -> Iterator[tuple[list[_Header], int]]:
    """Yields each run of headers on adjacent lines, and the index at which it ends."""
    run: list[_Header] = []
    for index, whole_line in enumerate(lines):
        line = whole_line[:_MAX_LENGTH]
        if header := _HEADER.match(line):
            run.append(_Header(index, header[1], header[2].strip()))
        elif run and _continues(run, line, lines[index + 1][:_MAX_LENGTH] if index + 1 < len(lines) else ""):
            run[-1] = run[-1]._replace(value=f"{run[-1].value} {line.strip()}".strip()[:_MAX_LENGTH])
        elif run:
            yield run, index
            run = []
    if run:
        yield run, len(lines)


def _continues(run: Sequence[_Header], line: str, next_line: str) -> bool:
    """Returns whether the line is more of the last header: a wrapped list of addresses, or a value on its own."""
    header = run[-1]
    if not line.strip() or line.lstrip().startswith(">"):
        return False
    if header.value:
        return "@" in line and ("@" in header.value or line.lstrip().startswith(("<", "[")) or header.value[-1] == "<")
    return bool(_HEADER.match(next_line)) or (len(run) > 1 and not next_line.strip())


def _opens_a_message(block: Sequence[_Header], is_spaced: bool, line_above: str, subject: str) -> bool:
    """Returns whether a block of lines that look like headers is the top of a copied message."""
    headers = [header for header in block if header.value]
    with_address = [header for header in headers if ADDRESS.search(header.value)]
    with_time = [header for header in headers if has_date_and_time(header.value) and "@" not in header.value]
    is_under_banner = bool(_BANNER.fullmatch(line_above))
    if len(headers) >= 3 and _repeats_subject(headers, subject):
        return True
    if not with_address:
        # Outlook gives colleagues by name alone. It puts the sender first, where a notice would have the date.
        is_set_off = is_under_banner or bool(_RULE.fullmatch(line_above))
        return is_set_off and len(headers) >= 4 and bool(with_time) and with_time[0] != headers[0]
    if with_time:
        return True
    if _is_contact_details(headers, with_address):
        return False
    if is_under_banner:
        return True
    if is_spaced:
        return len(headers) >= 3 and headers[0] in with_address
    names_a_person = any(BRACKETED_ADDRESS.search(header.value) for header in with_address)
    return len(headers) >= (2 if names_a_person or any(DATE.search(header.value) for header in headers) else 3)


def _repeats_subject(headers: Sequence[_Header], subject: str) -> bool:
    """Returns whether the mail is a reply or a forward, and one of the headers holds its subject."""
    topic = _topic(subject)
    is_reply_or_forward = topic != subject.strip()
    return bool(topic) and is_reply_or_forward and any(_topic(header.value) == topic for header in headers[1:])


def _topic(subject: str) -> str:
    return _SUBJECT_PREFIXES.sub("", subject, count=1).strip()


def _is_contact_details(headers: Sequence[_Header], with_address: Sequence[_Header]) -> bool:
    """Returns whether the block says how to reach someone, as a signature does."""
    if all(_CONTACT_NAME.search(header.name) for header in with_address):
        return True
    # A sender and a recipient outweigh a number, which may be the subject, or end a signature right above the headers.
    if len(with_address) > 1 and any(_NAME_BEFORE_ADDRESS.match(header.value) for header in with_address):
        return False
    return any(_PHONE_OR_SITE.fullmatch(header.value) and not DATE.fullmatch(header.value) for header in headers)
