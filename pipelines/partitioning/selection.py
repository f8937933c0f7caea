"""Chooses what to keep of one user's records, from that user's data alone."""

import hashlib
from collections import Counter

from pipelines.records.record import DUPLICATE, OVER_USER_CAP

# A record in transit: each example's encoded text and structure, its date and URL (or ""), and the
# input records that it stands for. A plain tuple, since millions are pickled.
Item = tuple[tuple[bytes, ...], str, str, int]


def _preference(item: Item) -> tuple[bool, str, bool, str, int]:
    """Of several copies the earliest is kept, so a text written before a split's date is not tested on."""
    _, date, url, rows = item
    return not date, date, not url, url, rows


class Selection:
    """Keeps the distinct records of lowest hash that fit the caps, in any order of arrival.

    The first record that does not fit keeps those of its leading examples that do, and the rest go.
    It holds at most twice the caps and one record. So it cannot remember what it let go, and a copy
    of such a record counts as over the cap, not as a duplicate.
    """

    __slots__ = ("_bytes", "_count", "_cutoff", "_items", "_lost", "_max_bytes", "_max_examples", "_rows")

    def __init__(self, max_examples: int, max_bytes: int) -> None:
        self._max_examples, self._max_bytes = max_examples, max_bytes
        self._items: dict[bytes, Item] = {}
        self._rows: dict[bytes, int] = {}  # in the copies passed over
        self._cutoff: bytes | None = None  # the lowest hash known not to fit whole
        self._count = self._bytes = self._lost = 0

    def __len__(self) -> int:
        return self._count

    def add(self, item: Item) -> None:
        content = b"".join(item[0])
        digest = hashlib.sha256(content).digest()
        if held := self._items.get(digest):
            self._items[digest], other = sorted((held, item), key=_preference)
            self._rows[digest] = self._rows.get(digest, 0) + other[3]
        elif self._cutoff is None or digest < self._cutoff:
            self._items[digest] = item
            self._count += len(item[0])
            self._bytes += len(content)
            if self._count > 2 * self._max_examples or self._bytes > 2 * self._max_bytes:
                self._trim()
        else:
            self._lost += item[3]

    def finish(self, dropped: Counter[str], capped: Counter[str]) -> list[Item]:
        """The records kept, in order of hash. Counts the rest in `dropped`, and what the caps did in `capped`."""
        fitting = self._trim()
        if self._cutoff is not None:
            texts, date, url, rows = self._items[self._cutoff]
            capped["users"] += 1
            if fitting:
                capped["examples_cut_from_kept_records"] += len(texts) - fitting
                self._items[self._cutoff] = texts[:fitting], date, url, rows
            else:
                self._let_go(self._cutoff)
            dropped[OVER_USER_CAP] += self._lost
        if self._rows:
            dropped[DUPLICATE] += sum(self._rows.values())
        return [self._items[digest] for digest in sorted(self._items)]

    def _trim(self) -> int:
        """Lets go of everything after the first record that overflows, and tells how many of its examples fit."""
        if self._cutoff is None and self._count <= self._max_examples and self._bytes <= self._max_bytes:
            return 0
        order = iter(sorted(self._items))
        self._count = self._bytes = 0
        for digest in order:
            for fitting, text in enumerate(self._items[digest][0]):
                if self._count == self._max_examples or self._bytes + len(text) > self._max_bytes:
                    self._cutoff = digest
                    for later in order:
                        self._let_go(later)
                    return fitting
                self._count += 1
                self._bytes += len(text)
        raise AssertionError("the records held were known to overflow")

    def _let_go(self, digest: bytes) -> None:
        self._lost += self._items.pop(digest)[3] + self._rows.pop(digest, 0)
