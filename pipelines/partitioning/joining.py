"""The Beam transform that brings the fragments of each record together, wherever they were read."""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import apache_beam as beam

from pipelines.dataset import DataError
from pipelines.partitioning.blocks import pack, unpack
from pipelines.partitioning.packing import packed
from pipelines.partitioning.partition import tag_tally
from pipelines.partitioning.tally import Tally
from pipelines.records.record import Dropped, JoinedSource
from pipelines.records.settings import Settings

_BUCKET_BYTES = 16 << 20
_FRAGMENTS_HELD = 20_000


def bucket_count(input_bytes: int) -> int:
    """Bounds a worker's memory, and has no effect on the output."""
    return 1 + input_bytes // _BUCKET_BYTES


def bucketed(results: Iterable[Any], buckets: int, file: str) -> Iterator[tuple[int, bytes] | Tally]:
    """Blocks of fragments by bucket, and last a tally of the rows that gave none."""
    tally, held = Tally(), 0
    values: dict[int, list[Any]] = defaultdict(list)
    try:
        for result in results:
            if isinstance(result, Dropped):
                tally.drop(result, file)
                continue
            values[zlib.crc32(result.key.encode()) % buckets].append(result.value)
            if (held := held + 1) % _FRAGMENTS_HELD == 0:
                yield from ((bucket, pack(values.pop(bucket))) for bucket in list(values))
    except DataError as error:
        tally.error = str(error)
    yield from ((bucket, pack(members)) for bucket, members in values.items())
    yield tally


class Join(beam.PTransform):
    """Takes what `bucketed` gives, and gives what `partition.WriteShards` takes."""

    def __init__(self, source: JoinedSource, settings: Settings, excluded: frozenset[bytes]) -> None:
        super().__init__()
        self._arguments = source, settings, excluded

    def expand(self, elements: beam.PCollection) -> beam.PCollection:
        read = elements | "Set tallies apart" >> beam.Map(tag_tally).with_outputs("tally", main="blocks")
        joined = (
            read.blocks
            | "Key" >> beam.Map(lambda keyed: keyed).with_output_types(tuple[int, bytes])
            | "Group by bucket" >> beam.GroupByKey()
            | "Put together" >> beam.FlatMap(_join, *self._arguments)
        )
        return (joined, read.tally) | "Join tallies" >> beam.Flatten()


def _join(
    bucket: tuple[int, Iterable[bytes]], source: JoinedSource, settings: Settings, excluded: frozenset[bytes]
) -> Iterator[Any]:
    values = (value for block in bucket[1] for value in unpack(block))
    yield from packed(source.join(values, excluded), settings, excluded)
