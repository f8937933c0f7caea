"""The Beam transform that spreads a source's parts over the workers and reads them."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import apache_beam as beam
from upath import UPath

from pipelines.dataset import DataError
from pipelines.partitioning.job import estimate_unpacked_size, list_inputs
from pipelines.partitioning.joining import JoinFragments, count_buckets, pack_fragments
from pipelines.partitioning.packing import pack_records
from pipelines.partitioning.tally import Tally
from pipelines.records.record import Dropped, JoinedSource, Record, Source
from pipelines.records.settings import Settings
from pipelines.runners.progress import StepCounter, doing_piece
from pipelines.runners.staging import stash_blocks, step_counter

_SCRATCH_FOLDER = "scratch"

PartKey = tuple[int, int]  # a part's number, and the number of one of the smaller parts that it unpacks into


class ReadSource(beam.PTransform):
    """Reads a source into the blocks and tallies that `partition.WriteShards` takes."""

    def __init__(self, source: Source, settings: Settings, excluded_users: frozenset[bytes], work: UPath) -> None:
        super().__init__()
        self._source = source
        self._settings = settings
        self._excluded_users = excluded_users
        self._scratch = work / _SCRATCH_FOLDER

    def expand(self, pipeline: beam.Pipeline) -> beam.PCollection:
        """Unpacks the parts and reads them. If the source yields fragments, it also joins them into records."""
        source = self._source
        numbered_parts = list(enumerate(source.parts()))
        unpacking = step_counter("Unpacking and scanning the input", len(numbered_parts))
        reading = step_counter("Reading the input")
        parts = (
            pipeline
            | "List parts" >> beam.Create(numbered_parts).with_output_types(tuple[int, Any])
            | "Unpack" >> beam.FlatMap(_unpack_part, source, self._scratch, unpacking, reading)
            # Grouping spreads the parts over the workers, and makes every read wait until all parts are unpacked.
            | "Spread" >> beam.GroupByKey()
            | "Take parts" >> beam.FlatMapTuple(lambda _, parts: parts).with_output_types(Any)
        )
        if isinstance(source, JoinedSource):
            bucket_count = count_buckets(estimate_unpacked_size(list_inputs(source.files)))
            pack_by_bucket = functools.partial(pack_fragments, bucket_count=bucket_count)
            fragments = parts | "Read" >> beam.FlatMap(_read_part, source, pack_by_bucket, reading)
            return fragments | "Join" >> JoinFragments(source, self._settings, self._excluded_users)
        pack = functools.partial(pack_records, settings=self._settings, excluded_users=self._excluded_users)
        return stash_blocks(parts | "Read" >> beam.FlatMap(_read_part, source, pack, reading))


def _unpack_part(
    numbered_part: tuple[int, Any],
    source: Source,
    scratch: UPath,
    unpacking: StepCounter | None,
    reading: StepCounter | None,
) -> Iterator[tuple[PartKey, Any]]:
    """Yields the parts to read in place of this one, each under its own key. On bad input it yields an error tally."""
    part_number, part = numbered_part
    with doing_piece(unpacking):
        try:
            subparts = list(source.unpack(part, scratch))
        except DataError as error:
            subparts = [Tally(error=str(error))]
    if reading:
        reading.add_waiting(len(subparts))
    for subpart_number, subpart in enumerate(subparts):
        yield (part_number, subpart_number), subpart


def _read_part(
    part: Any, source: Source, pack: Callable[..., Iterator[Any]], step: StepCounter | None
) -> Iterator[Any]:
    """Reads one part, and yields the blocks and the tally that `pack` makes of it."""

    # A generator, so that even a DataError from the call to `read` is raised inside `pack`, which reports it.
    def read_lazily() -> Iterator[Record | Dropped]:
        yield from source.read(part)

    with doing_piece(step):
        if isinstance(part, Tally):  # unpacking failed
            yield part
        else:
            yield from pack(read_lazily(), file=str(getattr(part, "file", part)))
