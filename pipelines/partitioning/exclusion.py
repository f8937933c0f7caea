"""Reads the file of `--exclude-users`: the users who asked to be left out of the dataset."""

import logging
import re
from collections.abc import Mapping, Set

from upath import UPath

from pipelines.dataset import DataError
from pipelines.dataset.shard import hash_user
from pipelines.formats.inputs import read_list_lines
from pipelines.records.identity import find_addresses
from pipelines.records.record import Source

_CELL = re.compile(r'(?:"[^"]*"|[^,;\t])+')
_QUOTED_CELL = re.compile(r'"((?:[^"]|"")*)"')
# Matches a trailing comment, JSON, or numbers like "12 345", which would be read as one number with grouped digits.
_MORE_THAN_AN_ID = re.compile(r'\S\s+#\s|^[{\[]\s*"|^\d{1,3}(?: \d{3})+$')
_MAX_LINES_LISTED = 50
_log = logging.getLogger("usertune.prepare")


def read_excluded_users(file: UPath, source: Source) -> dict[int, set[bytes]]:
    """Returns line number -> the hashes of the users whom that line may mean. Blank lines are left out."""
    if not file.is_file():
        raise DataError(f"--exclude-users: there is no file {file}. Give a text file with one user id a line.")
    users_by_line = {}
    for line_number, line in read_list_lines(file):
        try:
            if spellings := _parse_id_spellings(line):
                users_by_line[line_number] = _hash_users_named(spellings, source)
        except ValueError as error:
            raise DataError(f"{file}, line {line_number}: {error}. Write one user id a line, in full.") from None
    return users_by_line


def _hash_users_named(spellings: list[str], source: Source) -> set[bytes]:
    """Returns the hashes of all the users whom the source may know under one of these spellings."""
    user_hashes: set[bytes] = set()
    for spelling in spellings:
        user_hashes.update(hash_user(user) for user in source.users_named(spelling))
    return user_hashes


def _parse_id_spellings(line: str) -> list[str]:
    """Returns the ids that a line may spell. Raises ValueError if it seems to hold something other than an id.

    Every email address on the line counts, because excluding too many users is the safer mistake.
    """
    cells = [cell for cell in map(str.strip, _CELL.findall(line)) if cell not in ("", '""')]
    if len(cells) > 1 and not all(find_addresses(cell) and "://" not in cell for cell in cells):
        raise ValueError("the line has several cells (an id with a comma in it needs double quotes)")
    spellings = []
    for cell in cells:
        if match := _QUOTED_CELL.fullmatch(cell):
            cell = match[1].replace('""', '"').strip()
        elif _MORE_THAN_AN_ID.search(cell):
            raise ValueError("the line seems to hold more than an id (if it is one id, it needs double quotes)")
        spellings += [cell, *find_addresses(cell)]
    return spellings


def warn_of_unmatched_lines(file: UPath, users_by_line: Mapping[int, Set[bytes]], removed_users: Set[str]) -> None:
    """Logs a warning that lists the lines which matched no user of the input.

    `removed_users` holds the hashes, in hexadecimal, of the users whom the job met and left out.
    """
    unmatched = []
    for line_number, user_hashes in users_by_line.items():
        if not any(user_hash.hex() in removed_users for user_hash in user_hashes):
            unmatched.append(str(line_number))
    if not unmatched:
        return
    noun = "lines" if len(unmatched) > 1 else "line"
    where = f"{noun} {', '.join(unmatched[:_MAX_LINES_LISTED])}"
    if len(unmatched) > _MAX_LINES_LISTED:
        where += f" and {len(unmatched) - _MAX_LINES_LISTED:,} more"
    _log.warning("Warning: %s names no user of this input on %s. Nobody was left out for those.", file, where)
