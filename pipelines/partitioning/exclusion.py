"""Reads the list of users who asked to be left out."""

import logging
import re
from collections.abc import Mapping, Set

from upath import UPath

from pipelines.dataset import DataError
from pipelines.dataset.shard import hash_user
from pipelines.formats.lists import numbered_lines
from pipelines.records.identity import addresses_in
from pipelines.records.record import Source

_CELL = re.compile(r'(?:"[^"]*"|[^,;\t])+')
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')
# A comment, JSON, or numbers that would be read as the groups of one.
_MORE_THAN_AN_ID = re.compile(r'\S\s+#\s|^[{\[]\s*"|^\d{1,3}(?: \d{3})+$')
_LINES_LISTED = 50
_log = logging.getLogger("usertune.prepare")


def read_excluded(file: UPath, source: Source) -> dict[int, set[bytes]]:
    """For each line that is not blank, by its number, the hashes of the users whom it may mean."""
    if not file.is_file():
        raise DataError(f"--exclude-users: there is no file {file}. Give a text file with one user id a line.")
    users = {}
    for number, line in numbered_lines(file):
        try:
            if spellings := _spellings(line):
                users[number] = {hash_user(user) for spelling in spellings for user in source.users_named(spelling)}
        except ValueError as error:
            raise DataError(f"{file}, line {number}: {error}. Write one user id a line, in full.") from None
    return users


def _spellings(line: str) -> list[str]:
    """Leaving out too many is the safe mistake, so every address on a line counts."""
    cells = [cell for cell in map(str.strip, _CELL.findall(line)) if cell not in ("", '""')]
    if len(cells) > 1 and not all(addresses_in(cell) and "://" not in cell for cell in cells):
        raise ValueError("the line has several cells (an id with a comma in it needs double quotes)")
    spellings = []
    for cell in cells:
        if match := _QUOTED.fullmatch(cell):
            cell = match[1].replace('""', '"').strip()
        elif _MORE_THAN_AN_ID.search(cell):
            raise ValueError("the line seems to hold more than an id (if it is one id, it needs double quotes)")
        spellings += [cell, *addresses_in(cell)]
    return spellings


def warn_of_unmatched(file: UPath, lines: Mapping[int, Set[bytes]], found: Set[str]) -> None:
    """`found` holds the hashes, in hexadecimal, of the users who were left out."""
    missed = [str(number) for number, users in lines.items() if not any(user.hex() in found for user in users)]
    if missed:
        more = f" and {len(missed) - _LINES_LISTED:,} more" if missed[_LINES_LISTED:] else ""
        where = f"line{'s' if missed[1:] else ''} {', '.join(missed[:_LINES_LISTED])}{more}"
        _log.warning("Warning: %s names no user of this input on %s. Nobody was left out for those.", file, where)
