"""The Beam transform that brings together the fragments of a record, such as the turns of one conversation.

Fragments may be read by different workers. Each goes to a bucket chosen by the hash of its key, and the source joins
the fragments of one bucket at a time.
"""

import itertools
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import apache_beam as beam

from pipelines.dataset import DataError
from pipelines.partitioning.blocks import pack, unpack
from pipelines.partitioning.packing import pack_records
from pipelines.partitioning.partition import tag_tally
from pipelines.partitioning.tally import Tally
from pipelines.records.record import Dropped, JoinedSource
from pipelines.records.settings import Settings
from pipelines.runners.staging import GroupAndApply, stash_blocks

_BUCKET_BYTES = 16 << 20
_FRAGMENTS_HELD = 20_000  # a reader sends its fragments on whenever it has collected this many


def count_buckets(input_bytes: int) -> int:
    """Returns how many buckets to use. The number bounds a worker's memory, and has no effect on the output."""
    return 1 + input_bytes // _BUCKET_BYTES


def pack_fragments(results: Iterable[Any], bucket_count: int, file: str) -> Iterator[tuple[int, bytes] | Tally]:
    """Yields (bucket, block of fragments' values), and last a tally of the rows that were dropped.

    If reading `results` raises a DataError, the tally carries its message.
    """
    tally = Tally()
    fragment_count = 0
    values_by_bucket: dict[int, list[Any]] = defaultdict(list)
    try:
        for result in results:
            if isinstance(result, Dropped):
                tally.count_dropped(result, file)
                continue
            bucket = zlib.crc32(result.key.encode()) % bucket_count
            values_by_bucket[bucket].append(result.value)
            fragment_count += 1
            if fragment_count % _FRAGMENTS_HELD == 0:
                yield from _flush_buckets(values_by_bucket)
    except DataError as error:
        tally.error = str(error)
    yield from _flush_buckets(values_by_bucket)
    yield tally


def _flush_buckets(values_by_bucket: dict[int, list[Any]]) -> Iterator[tuple[int, bytes]]:
    """Yields a block for each bucket, and empties the dictionary."""
    for bucket in list(values_by_bucket):
        yield bucket, pack(values_by_bucket.pop(bucket))


class JoinFragments(beam.PTransform):
    """Turns the output of `pack_fragments` into the blocks and tallies that `partition.WriteShards` takes."""

    def __init__(self, source: JoinedSource, settings: Settings, excluded_users: frozenset[bytes]) -> None:
        super().__init__()
        self._source = source
        self._settings = settings
        self._excluded_users = excluded_users

    def expand(self, elements: beam.PCollection) -> beam.PCollection:
        """Groups the blocks by bucket and joins each bucket. Tallies pass through unchanged."""
        tagged = elements | "Set tallies apart" >> beam.Map(tag_tally).with_outputs("tally", main="blocks")
        joined = (tagged.blocks,) | "Put together" >> GroupAndApply(
            _join_bucket,
            *(self._source, self._settings, self._excluded_users),
            title="Putting the records together",
            pair_type=tuple[int, bytes],
        )
        return (stash_blocks(joined.main), tagged.tally) | "Join tallies" >> beam.Flatten()


def _join_bucket(
    bucket: tuple[int, Iterable[bytes]], source: JoinedSource, settings: Settings, excluded_users: frozenset[bytes]
) -> Iterator[Any]:
    """Joins one bucket's fragments into records, and yields their blocks and their tally."""
    _, blocks = bucket
    values = itertools.chain.from_iterable(map(unpack, blocks))
    yield from pack_records(source.join(values, excluded_users), settings, excluded_users)
