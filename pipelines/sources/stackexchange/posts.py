"""Stack Exchange's posts and comments, in one shape whether they come from a dump or from a CSV export.

A post's text is its title, if it is a question, and its body as plain text with the spacing of code blocks kept. A
comment stays Markdown. The date is `CreationDate`.
"""

from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple

from upath import UPath

from pipelines.formats.spans import FileSpan
from pipelines.formats.xml_rows import read_rows
from pipelines.records.dates import BadDate, parse_date
from pipelines.records.record import Dropped, malformed


class Post(NamedTuple):
    """A question, an answer or a comment, before its owner's id is checked and its HTML is made text."""

    line: int
    owner: str  # the user id, as the file spells it
    date: datetime | None
    text: str  # a question's title, or the whole of a comment
    html: str  # the body of a question or an answer


def read_dump(span: FileSpan, kind: str) -> Iterator[Post | Dropped]:
    """Yields each row in a span of a dump's XML file, or why it is dropped. `kind` is "posts" or "comments"."""
    owner_attribute = "OwnerUserId" if kind == "posts" else "UserId"
    text_attribute = "Title" if kind == "posts" else "Text"
    for row in read_rows(span, kind):
        if isinstance(row, Dropped):
            yield row
            continue
        line, attributes = row
        try:
            date = parse_date(attributes.get("CreationDate", ""))
        except BadDate:
            yield malformed(line, "'CreationDate' is not a date")
        else:
            owner = attributes.get(owner_attribute, "")
            yield Post(line, owner, date, attributes.get(text_attribute, ""), attributes.get("Body", ""))


def first_row_key(file: UPath, kind: str) -> tuple[str, ...] | None:
    """Returns the kind, id and date of a dump's first row, or None if the file has no such row.

    They tell a site from every other, and stay the same in the site's later dumps.
    """
    match next(read_rows(FileSpan(file, file), kind), None):
        case (_, {"Id": str(row_id), "CreationDate": str(creation_date)}):
            return kind, row_id, creation_date
    return None
