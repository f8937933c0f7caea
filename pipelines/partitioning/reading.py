"""The Beam transform that spreads a source's parts over the workers and reads them."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import apache_beam as beam
from upath import UPath

from pipelines.dataset import DataError
from pipelines.partitioning.job import list_inputs, unpacked_size
from pipelines.partitioning.joining import Join, bucket_count, bucketed
from pipelines.partitioning.packing import packed
from pipelines.partitioning.tally import Tally
from pipelines.records.record import Dropped, JoinedSource, Record, Source
from pipelines.records.settings import Settings

_SCRATCH = "scratch"

PartKey = tuple[int, int]  # a part's number, and its piece's


class ReadSource(beam.PTransform):
    """Gives what `partition.WriteShards` takes."""

    def __init__(self, source: Source, settings: Settings, excluded: frozenset[bytes], work: UPath) -> None:
        super().__init__()
        self._source, self._settings, self._excluded, self._scratch = source, settings, excluded, work / _SCRATCH

    def expand(self, pipeline: beam.Pipeline) -> beam.PCollection:
        source, settings, excluded = self._source, self._settings, self._excluded
        parts = (
            pipeline
            | "List parts" >> beam.Create(list(enumerate(source.parts()))).with_output_types(tuple[int, Any])
            | "Unpack" >> beam.FlatMap(_unpack, source, self._scratch)
            # Grouping spreads the pieces, and holds every read back until all is unpacked.
            | "Spread" >> beam.GroupByKey()
            | "Take parts" >> beam.FlatMapTuple(lambda _, parts: parts).with_output_types(Any)
        )
        if isinstance(source, JoinedSource):
            buckets = bucket_count(unpacked_size(list_inputs(source.files)))
            fragments = parts | "Read" >> beam.FlatMap(_read, source, functools.partial(bucketed, buckets=buckets))
            return fragments | Join(source, settings, excluded)
        pack = functools.partial(packed, settings=settings, excluded=excluded)
        return parts | "Read" >> beam.FlatMap(_read, source, pack)


def _unpack(numbered: tuple[int, Any], source: Source, scratch: UPath) -> Iterator[tuple[PartKey, Any]]:
    number, part = numbered
    try:
        pieces = list(source.unpack(part, scratch))
    except DataError as error:
        pieces = [Tally(error=str(error))]
    for place, piece in enumerate(pieces):
        yield (number, place), piece


def _read(part: Any, source: Source, pack: Callable[..., Iterator[Any]]) -> Iterator[Any]:
    def results() -> Iterator[Record | Dropped]:
        yield from source.read(part)

    if isinstance(part, Tally):
        yield part
    else:
        if sentences := getattr(part, "not_covered", ()):
            yield Tally(not_covered=set(sentences))
        yield from pack(results(), file=str(getattr(part, "file", part)))
