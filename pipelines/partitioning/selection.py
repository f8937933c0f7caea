"""Removes one user's duplicate records and applies the caps per user, from that user's data alone."""

import hashlib
from collections import Counter
from typing import Final

from pipelines.records.record import DUPLICATE, OVER_USER_CAP

# A record on its way through the job, as (examples, date, url, rows). It is a plain tuple, since millions are pickled.
#   examples: for each of its examples, the encoded features other than the date and the URL
#   date, url: "" if it has none
#   rows: how many input rows it stands for
EncodedRecord = tuple[tuple[bytes, ...], str, str, int]
_EXAMPLES: Final = 0
_ROWS: Final = 3


def _rank_copy(record: EncodedRecord) -> tuple[bool, str, bool, str, int]:
    """Returns the sort key that puts first the copy to keep, among records with the same examples.

    That is the earliest dated one, so that a text written before a split's date is not tested on.
    """
    _, date, url, rows = record
    return not date, date, not url, url, rows


class RecordSelector:
    """Keeps those of one user's distinct records that have the lowest hashes and together fit the caps.

    The result does not depend on the order in which the records arrive. In order of hash, the first record that does
    not fit whole keeps those of its leading examples that do, and all later records are dropped.

    The selector holds at most twice the caps plus one record. So it cannot remember what it discarded, and a copy of a
    discarded record counts as over the cap, not as a duplicate.
    """

    __slots__ = (
        "_byte_count",
        "_cutoff",
        "_duplicate_rows",
        "_example_count",
        "_max_bytes",
        "_max_examples",
        "_records",
        "_rows_over_cap",
    )

    def __init__(self, max_examples: int, max_bytes: int) -> None:
        self._max_examples = max_examples
        self._max_bytes = max_bytes
        self._records: dict[bytes, EncodedRecord] = {}  # by the hash of their examples
        self._duplicate_rows: dict[bytes, int] = {}  # by the same hash, the input rows of the copies not kept
        self._cutoff: bytes | None = None  # the lowest hash of a record that is known not to fit whole
        self._example_count = 0
        self._byte_count = 0
        self._rows_over_cap = 0

    def __len__(self) -> int:
        """Returns the number of examples held, not counting those of the cutoff record that do not fit."""
        return self._example_count

    def add(self, record: EncodedRecord) -> None:
        """Takes the user's next record."""
        content = b"".join(record[_EXAMPLES])
        digest = hashlib.sha256(content).digest()
        if earlier_copy := self._records.get(digest):
            preferred, duplicate = sorted((earlier_copy, record), key=_rank_copy)
            self._records[digest] = preferred
            self._duplicate_rows[digest] = self._duplicate_rows.get(digest, 0) + duplicate[_ROWS]
        elif self._cutoff is None or digest < self._cutoff:
            self._records[digest] = record
            self._example_count += len(record[_EXAMPLES])
            self._byte_count += len(content)
            # Trimming sorts all the records, so it waits until there is a lot to trim.
            if self._example_count > 2 * self._max_examples or self._byte_count > 2 * self._max_bytes:
                self._trim()
        else:
            self._rows_over_cap += record[_ROWS]

    def finish(self, dropped: Counter[str], capped: Counter[str]) -> list[EncodedRecord]:
        """Returns the records to keep, in order of hash.

        It adds the rows of the other records to `dropped`, and what the caps did to `capped`.
        """
        examples_that_fit = self._trim()
        if self._cutoff is not None:
            examples, date, url, rows = self._records[self._cutoff]
            capped["users"] += 1
            if examples_that_fit:
                capped["examples_cut_from_kept_records"] += len(examples) - examples_that_fit
                self._records[self._cutoff] = examples[:examples_that_fit], date, url, rows
            else:
                self._discard(self._cutoff)
            dropped[OVER_USER_CAP] += self._rows_over_cap
        if self._duplicate_rows:
            dropped[DUPLICATE] += sum(self._duplicate_rows.values())
        return [self._records[digest] for digest in sorted(self._records)]

    def _trim(self) -> int:
        """Makes the first record that does not fit whole the cutoff, and discards all the records after it.

        Returns how many examples of the cutoff record fit, or 0 if everything fits.
        """
        if self._cutoff is None and self._example_count <= self._max_examples and self._byte_count <= self._max_bytes:
            return 0
        digests = iter(sorted(self._records))
        self._example_count = 0
        self._byte_count = 0
        for digest in digests:
            for position, example in enumerate(self._records[digest][_EXAMPLES]):
                if self._example_count == self._max_examples or self._byte_count + len(example) > self._max_bytes:
                    self._cutoff = digest
                    for later_digest in digests:
                        self._discard(later_digest)
                    return position
                self._example_count += 1
                self._byte_count += len(example)
        raise AssertionError("the records held were known to overflow")

    def _discard(self, digest: bytes) -> None:
        """Forgets a record, and counts its rows and those of its copies as over the cap."""
        self._rows_over_cap += self._records.pop(digest)[_ROWS] + self._duplicate_rows.pop(digest, 0)
