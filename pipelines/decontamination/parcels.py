"""Packs what the steps of the filter send to each other, and unpacks it on arrival.

A parcel is a kind and a payload. Steps send parcels to a destination, which is the number of a partition or of a shard
of examples, and Beam delivers all the parcels of one destination together. CoGroupByKey would tell the kinds apart too,
but it loads a whole group into memory.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from pipelines.decontamination.buckets import gather, scatter
from pipelines.partitioning import blocks

# The kinds of parcel. Keys and pairs travel as rows of a table, and the others as blocks of Python objects.
DOCUMENTS, DOCUMENT_KEYS, EXAMPLE_KEYS, PAIRS, CANDIDATES, REMOVALS = range(6)

Parcel = tuple[int, bytes]  # a kind and a payload
AddressedParcel = tuple[int, Parcel]  # a destination and one parcel for it
Delivery = tuple[int, Iterable[Parcel]]  # a destination and all its parcels, which can be iterated more than once


def send_rows(kind: int, rows: np.ndarray, destinations: np.ndarray) -> Iterator[AddressedParcel]:
    """Yields a parcel with each destination's rows of a table. `destinations` has an entry for each row."""
    for destination, payload in scatter(rows, destinations):
        yield destination, (kind, payload)


def receive_rows(parcels: Iterable[Parcel], kind: int) -> Iterator[np.ndarray]:
    """Returns the rows in the parcels of this kind, as tables of a bounded size."""
    return gather(_payloads(parcels, kind))


def send_items(kind: int, items: Iterable[tuple[int, int, Any]]) -> Iterator[AddressedParcel]:
    """Yields parcels of items, given as (destination, rough size in bytes, item).

    It holds only a few blocks' worth of items at a time, so a destination may get several parcels.
    """
    waiting: dict[int, list[Any]] = defaultdict(list)
    waiting_bytes = 0
    for destination, size, item in items:
        waiting[destination].append(item)
        waiting_bytes += size
        if waiting_bytes >= 4 * blocks.BLOCK_BYTES:
            yield from _flush(kind, waiting)
            waiting_bytes = 0
    yield from _flush(kind, waiting)


def _flush(kind: int, waiting: dict[int, list[Any]]) -> Iterator[AddressedParcel]:
    """Yields a parcel for each destination, and empties the dictionary."""
    for destination in list(waiting):
        yield destination, (kind, blocks.pack(waiting.pop(destination)))


def receive_batches(parcels: Iterable[Parcel], kind: int) -> Iterator[list[Any]]:
    """Returns the items in the parcels of this kind, as one list for each parcel."""
    return map(blocks.unpack, _payloads(parcels, kind))


def receive_items(parcels: Iterable[Parcel], kind: int) -> Iterator[Any]:
    """Yields the items in the parcels of this kind, one by one."""
    for batch in receive_batches(parcels, kind):
        yield from batch


def _payloads(parcels: Iterable[Parcel], kind: int) -> Iterator[bytes]:
    return (payload for parcel_kind, payload in parcels if parcel_kind == kind)
