"""Reads the short lists that people write by hand and name in an option."""

from collections.abc import Iterator

from upath import UPath

from pipelines.dataset import DataError
from pipelines.formats.fields import is_unicode
from pipelines.formats.inputs import read_lines


def numbered_lines(file: UPath) -> Iterator[tuple[int, str]]:
    """A line in another encoding would match nobody, and nothing would show it."""
    for number, padded in enumerate(read_lines(file, "utf-8"), 1):
        line = padded.rstrip("\0")
        if "\0" in line or not is_unicode(line):
            raise DataError(f"{file}, line {number}: not readable text. Save the list as UTF-8.")
        yield number, line
