"""A Stack Exchange site's table from user ids to network accounts, at 8 bytes a user."""

import bisect
import functools
from array import array
from collections.abc import Sequence

import numpy as np
from upath import UPath

from pipelines.dataset import DataError
from pipelines.formats.archives import Packed, scratch_file, unpack
from pipelines.formats.spans import FileSpan
from pipelines.formats.xml_rows import check_start, read_rows
from pipelines.records.record import Dropped

NO_ACCOUNT = 0
_ID_BITS = 32  # Stack Exchange's ids are 32-bit integers
_ROW = np.dtype("<u8")  # the user id in the high half, the account in the low


class Accounts:
    def __init__(self, table: bytes) -> None:
        self._rows = np.frombuffer(table, _ROW).astype(np.uint64, copy=False).data

    def of(self, user_id: int) -> int | None:
        """None for an id that Users.xml does not list, and NO_ACCOUNT for one that it lists without an account."""
        place = bisect.bisect_left(self._rows, user_id << _ID_BITS)
        if place == len(self._rows):
            return None
        listed_id, account = divmod(self._rows[place], 1 << _ID_BITS)
        return account if listed_id == user_id else None


def table_file(scratch: UPath, site: str) -> UPath:
    return scratch_file(scratch, f"accounts of {site}")


@functools.lru_cache(maxsize=2)
def load_accounts(file: UPath) -> Accounts:
    return Accounts(file.read_bytes())


def build_table(users_files: Sequence[Packed], scratch: UPath) -> bytes:
    """From one site's Users.xml files. A row that cannot be read is left out, so its user is not listed."""
    found = array("Q")
    for packed in users_files:
        data = unpack(packed, scratch, functools.partial(check_start, packed.path, "users"))
        for row in read_rows(FileSpan(packed.path, data), "users"):
            if isinstance(row, Dropped):
                continue
            user_id, account = _number(row[1].get("Id", "")), _number(row[1].get("AccountId") or "0")
            if user_id is not None and account is not None:
                found.append(user_id << _ID_BITS | account)
        if not packed.is_plain:
            data.unlink()
    rows = np.frombuffer(found, np.uint64)
    rows.sort()
    halves = rows.astype(_ROW, copy=False).view("<u4")
    accounts, ids = halves[0::2], halves[1::2]
    if not accounts.any():
        raise DataError(
            f"{users_files[-1].path} gives no user an AccountId, so people cannot be followed across sites. "
            "Give a later dump, or leave this file out to count a person on each site apart."
        )
    if (clashes := np.flatnonzero((ids[1:] == ids[:-1]) & (accounts[1:] != accounts[:-1]))).size:
        raise DataError(
            f"{users_files[-1].path}: user {ids[clashes[0]]} has two accounts on one site. "
            "Give one dump of each site, and each site under its own name."
        )
    return halves.tobytes()


def _number(text: str) -> int | None:
    text = text.strip()
    return int(text) if text.isdecimal() and len(text) <= 10 and int(text) < 1 << _ID_BITS else None
