"""A Stack Exchange site's table from user ids to network accounts, at 8 bytes a user.

A person has another user id on each site, and one network account for all of them. Each site's Users.xml links the
two, which lets a person who writes on several sites be protected as one user.
"""

import bisect
import functools
from array import array
from collections.abc import Sequence

import numpy as np
from upath import UPath

from pipelines.dataset import DataError
from pipelines.dataset.file_operations import remove_file
from pipelines.formats.archives import PackedFile, scratch_file, unpack
from pipelines.formats.spans import FileSpan
from pipelines.formats.xml_rows import check_start, read_rows
from pipelines.records.record import Dropped

NO_ACCOUNT = 0
_ID_BITS = 32  # Stack Exchange's ids are 32-bit integers
_MAX_ID_DIGITS = 10
_ROW_DTYPE = np.dtype("<u8")  # the user id in the high half, the account in the low


class AccountTable:
    """Looks up network accounts, by binary search in the bytes that `build_account_table` returns."""

    def __init__(self, table: bytes) -> None:
        self._rows = np.frombuffer(table, _ROW_DTYPE).astype(np.uint64, copy=False).data

    def account_of(self, user_id: int) -> int | None:
        """Returns the user's account: NO_ACCOUNT if Users.xml lists the id without one, and None if it lacks the id."""
        index = bisect.bisect_left(self._rows, user_id << _ID_BITS)
        if index == len(self._rows):
            return None
        listed_id, account = divmod(self._rows[index], 1 << _ID_BITS)
        return account if listed_id == user_id else None


def account_table_file(scratch: UPath, site: str) -> UPath:
    """Returns the path of the site's table in the scratch folder that the workers share."""
    return scratch_file(scratch, f"accounts of {site}")


@functools.lru_cache(maxsize=2)
def load_account_table(file: UPath) -> AccountTable:
    """Reads a stored table. The latest are cached, since every part of a site needs the same one."""
    return AccountTable(file.read_bytes())


def build_account_table(users_files: Sequence[PackedFile], scratch: UPath) -> bytes:
    """Returns the sorted table of one site's Users.xml files.

    A row that cannot be read is left out, so its user is not listed. Raises DataError if no user has an account, or
    if one has two.
    """
    unsorted_rows = array("Q")
    for packed in users_files:
        xml_file = unpack(packed, scratch, functools.partial(check_start, packed.path, "users"))
        for row in read_rows(FileSpan(packed.path, xml_file), "users"):
            if isinstance(row, Dropped):
                continue
            _, attributes = row
            user_id = _parse_id(attributes.get("Id", ""))
            account_text = attributes.get("AccountId")
            account = _parse_id(account_text) if account_text else NO_ACCOUNT
            if user_id is not None and account is not None:
                unsorted_rows.append(user_id << _ID_BITS | account)
        if not packed.is_plain:
            remove_file(xml_file)  # the unpacked copy
    rows = np.frombuffer(unsorted_rows, np.uint64)
    rows.sort()
    halves = rows.astype(_ROW_DTYPE, copy=False).view("<u4")
    _check_accounts(users_files[-1].path, user_ids=halves[1::2], accounts=halves[0::2])
    return halves.tobytes()


def _check_accounts(file: UPath, user_ids: np.ndarray, accounts: np.ndarray) -> None:
    """Raises DataError if no user has an account, or if one has two. `user_ids` is sorted."""
    if not accounts.any():
        raise DataError(
            f"{file} gives no user an AccountId, so people cannot be followed across sites. "
            "Give a later dump, or leave this file out to count a person on each site apart."
        )
    clashes = np.flatnonzero((user_ids[1:] == user_ids[:-1]) & (accounts[1:] != accounts[:-1]))
    if clashes.size:
        raise DataError(
            f"{file}: user {user_ids[clashes[0]]} has two accounts on one site. "
            "Give one dump of each site, and each site under its own name."
        )


def _parse_id(text: str) -> int | None:
    """Returns the text as an unsigned 32-bit number, or None if it is not one."""
    text = text.strip()
    if not text.isdecimal() or len(text) > _MAX_ID_DIGITS:
        return None
    number = int(text)
    return number if number < 1 << _ID_BITS else None
