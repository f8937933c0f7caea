"""The join that proposes pairs: it finds the ids of texts that share a key.

Rows travel as arrays, since Beam pays a fixed cost for each element. A table is an array with two uint64 columns. It
holds (key, id) on the way into the join, and (id, id) for the pairs that come out.

A match is missed if the two texts share no key, or if for every key that they share, MAX_IDS_PER_BUCKET other texts
stand for the bucket and none of those matches.
"""

from collections.abc import Iterable, Iterator

import numpy as np

# A bucket is the texts that share a key. A key that very many texts share would make too many pairs, so only this many
# of its texts stand for the rest.
MAX_IDS_PER_BUCKET = 8
_CHUNK_BYTES = 8 << 20


def make_table(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Returns a table with these two columns."""
    return np.column_stack([left.astype(np.uint64, copy=False), right.astype(np.uint64, copy=False)])


def scatter(rows: np.ndarray, destinations: np.ndarray) -> Iterator[tuple[int, bytes]]:
    """Yields each destination with its rows, as bytes. `destinations` holds a small integer for each row."""
    if not len(rows):
        return
    smallest_type = np.min_scalar_type(int(destinations.max()))  # small integer types sort in linear time
    destinations = destinations.astype(smallest_type)
    order = np.argsort(destinations, kind="stable")
    destinations = destinations[order]
    rows = rows.take(order, axis=0)
    starts = np.flatnonzero(np.r_[True, destinations[1:] != destinations[:-1]]).tolist()
    ends = [*starts[1:], len(rows)]
    for start, end in zip(starts, ends, strict=True):
        yield int(destinations[start]), rows[start:end].astype("<u8", copy=False).tobytes()


def gather(payloads: Iterable[bytes]) -> Iterator[np.ndarray]:
    """Yields the rows that `scatter` turned into bytes, in tables of a bounded size."""
    chunk = bytearray()
    for payload in payloads:
        chunk += payload
        if len(chunk) >= _CHUNK_BYTES:
            yield np.frombuffer(chunk, "<u8").reshape(-1, 2)
            chunk = bytearray()
    if chunk:
        yield np.frombuffer(chunk, "<u8").reshape(-1, 2)


def unique_rows(rows: np.ndarray) -> np.ndarray:
    """Returns each distinct row of the table once, sorted by the first column and then the second."""
    rows = rows.take(np.lexsort((rows[:, 1], rows[:, 0])), axis=0)
    differs_from_previous = np.ones(len(rows), bool)
    differs_from_previous[1:] = (rows[1:, 0] != rows[:-1, 0]) | (rows[1:, 1] != rows[:-1, 1])
    return rows[differs_from_previous]


class KeyBuckets:
    """The MAX_IDS_PER_BUCKET lowest ids of each key in tables of (key, id), whatever the order of the rows."""

    def __init__(self, tables: Iterable[np.ndarray]) -> None:
        kept = np.empty((0, 2), np.uint64)
        for rows in tables:
            kept = unique_rows(np.concatenate([kept, rows]))
            # The rows are sorted, so a row is over the limit if the row that many before it has the same key.
            within_limit = np.ones(len(kept), bool)
            within_limit[MAX_IDS_PER_BUCKET:] = kept[MAX_IDS_PER_BUCKET:, 0] != kept[:-MAX_IDS_PER_BUCKET, 0]
            kept = kept[within_limit]
        self._keys, self._ids = kept.T.copy()

    def find_pairs(self, rows: np.ndarray) -> np.ndarray:
        """Returns a table that pairs each id in a bucket (left) with the id of each row that has its key (right)."""
        if not len(self._keys):
            return rows[:0]
        keys, ids = rows.take(np.argsort(rows[:, 0]), axis=0).T  # sorted keys are found much faster
        positions = np.asarray(self._keys.searchsorted(keys))
        pairs = []
        # Each pass pairs every row with the next id in its bucket, and drops the rows whose bucket has no more.
        for _ in range(MAX_IDS_PER_BUCKET):
            in_bucket = (positions < len(self._keys)) & (self._keys.take(positions, mode="clip") == keys)
            keys, ids, positions = keys[in_bucket], ids[in_bucket], positions[in_bucket]
            pairs.append(make_table(self._ids[positions], ids))
            positions += 1
        return np.concatenate(pairs)
