"""Stack Exchange's posts and comments, in one shape whether they come from a dump or from a CSV export."""

from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple

from upath import UPath

from pipelines.formats.spans import FileSpan
from pipelines.formats.xml_rows import read_rows
from pipelines.records.dates import BadDate, parse_date
from pipelines.records.record import Dropped, malformed


class Post(NamedTuple):
    line: int
    owner: str  # as the file spells it
    date: datetime | None
    text: str  # a question's title, or the whole of a comment
    html: str


def read_dump(span: FileSpan, kind: str) -> Iterator[Post | Dropped]:
    owner, text = ("OwnerUserId", "Title") if kind == "posts" else ("UserId", "Text")
    for result in read_rows(span, kind):
        if isinstance(result, Dropped):
            yield result
            continue
        line, row = result
        try:
            date = parse_date(row.get("CreationDate", ""))
        except BadDate:
            yield malformed(line, "'CreationDate' is not a date")
        else:
            yield Post(line, row.get(owner, ""), date, row.get(text, ""), row.get("Body", ""))


def opening(file: UPath, kind: str) -> tuple[str, ...] | None:
    """What tells a dump's first row from any other site's, and stays the same in later dumps."""
    match next(read_rows(FileSpan(file, file), kind), None):
        case (_, {"Id": str(number), "CreationDate": str(created)}):
            return kind, number, created
    return None
