"""Reads the short lists that people write by hand and name in an option."""

from collections.abc import Iterator

from upath import UPath

from pipelines.dataset import DataError
from pipelines.formats.fields import is_unicode
from pipelines.formats.inputs import read_lines


def numbered_lines(file: UPath) -> Iterator[tuple[int, str]]:
    """Yields each line of a hand-written list, such as that of --exclude-users, with its number.

    The list must be UTF-8. A line in another encoding would match no user, and nothing would show the mistake.
    """
    for line_number, padded_line in enumerate(read_lines(file, "utf-8"), 1):
        line = padded_line.rstrip("\0")
        if "\0" in line or not is_unicode(line):
            raise DataError(f"{file}, line {line_number}: not readable text. Save the list as UTF-8.")
        yield line_number, line
