"""The Beam transform that filters a corpus, in two rounds of the same three joins.

Each round compares the documents with query texts:

1. Pair. Texts that share a key meet, which proposes pairs of a query and a candidate document.
2. Fetch. Each pair goes to the worker that holds its query, and picks up the query's text.
3. Compare. That text goes to the worker that holds the candidate, and the two are compared exactly.

In the first round the queries are the fine-tuning examples. In the second they are the documents that the first round
kept, so that no clean document is removed for resembling one that the first round removed.

Documents are spread over partitions by id, and keys by value. A worker holds one partition's documents or buckets in
memory, and streams the rest past them. The number of partitions never changes the result.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import apache_beam as beam
from upath import UPath

from pipelines.decontamination import steps
from pipelines.decontamination.examples import FineTuningExamples
from pipelines.decontamination.matching import BAND_BYTES
from pipelines.partitioning.partition import tag_tally
from pipelines.partitioning.tally import Tally, add_tallies
from pipelines.records.settings import Settings
from pipelines.runners.progress import StepCounter, doing_piece
from pipelines.runners.staging import GroupAndApply, stash_blocks, step_counter

# Partitions are small while there are few, so that every core has work. Once there are many they grow, up to a limit.
SMALL_PARTITION_BYTES = 8 << 20
_MAX_SMALL_PARTITIONS = 256
_MAX_PARTITION_BYTES = 128 << 20


class Decontaminate(beam.PTransform):
    """Filters the blocks of `reading.ReadSource` on their way to `partition.WriteShards`.

    It writes why each document was removed into `removals_folder`.
    """

    def __init__(
        self, examples: FineTuningExamples, domains: frozenset[str], settings: Settings, removals_folder: UPath
    ) -> None:
        super().__init__()
        self._examples = examples
        self._domains = domains
        self._settings = settings
        self._removals_folder = str(removals_folder)

    def expand(self, elements: beam.PCollection) -> beam.PCollection:
        """Connects the functions of `steps`, and returns the blocks of the kept documents with all the tallies."""
        examples = self._examples
        tagged = elements | "Set tallies apart" >> beam.Map(tag_tally).with_outputs("tally", main="blocks")
        reading_tally = tagged.tally | "Add up reading" >> beam.CombineGlobally(add_tallies)
        partition_count = beam.pvalue.AsSingleton(
            reading_tally | "Plan partitions" >> beam.Map(_count_partitions, examples, self._settings)
        )

        # The first round: documents against examples.
        hashed = tagged.blocks | "Hash documents" >> _flat_map(
            steps.hash_documents, bool(examples.example_count), partition_count, extra_outputs=["keys"]
        )
        shards = elements.pipeline | "List examples" >> beam.Create(range(examples.shard_count)) | beam.Reshuffle()
        hashing = step_counter("Hashing the examples of --against", examples.shard_count)
        example_keys = shards | "Hash examples" >> _flat_map(
            _hash_examples, hashing, examples, partition_count, extra_outputs=["tally"]
        )
        example_pairs = (hashed.keys, example_keys.main) | "Pair with examples" >> _join(
            steps.pair_with_examples, examples
        )
        example_queries = (example_pairs.main,) | "Fetch examples" >> _join(
            steps.fetch_examples, examples, partition_count, extra_outputs=["tally"]
        )
        clean = (hashed.main, example_queries.main) | "Compare with examples" >> _join(
            steps.compare_with_examples, examples, self._domains, partition_count, extra_outputs=["keys", "removals"]
        )

        # The second round: the remaining documents against each other.
        document_pairs = (clean.keys,) | "Pair documents" >> _join(steps.pair_documents, partition_count)
        document_queries = (clean.main, document_pairs.main) | "Fetch documents" >> _join(
            steps.fetch_documents, partition_count
        )
        kept = (clean.main, clean.removals, document_queries.main) | "Compare documents" >> _join(
            steps.compare_documents, self._removals_folder, partition_count
        )
        return (
            stash_blocks(kept.main),
            reading_tally,
            example_keys.tally,
            example_queries.tally,
        ) | "Join results" >> beam.Flatten()


def _flat_map(
    function: Callable[..., Iterable[Any]], *arguments: Any, extra_outputs: Sequence[str] = ()
) -> beam.PTransform:
    """Returns a FlatMap whose outputs are named "main" and `extra_outputs`."""
    return beam.FlatMap(function, *arguments).with_outputs(*extra_outputs, main="main")


def _join(function: Callable[..., Iterable[Any]], *arguments: Any, extra_outputs: Sequence[str] = ()) -> GroupAndApply:
    """Returns the step that groups parcels by destination, and calls `function(delivery, *arguments)` on each group."""
    return GroupAndApply(
        function, *arguments, title="Filtering", pair_type=tuple[int, tuple[int, bytes]], extra_outputs=extra_outputs
    )


def _hash_examples(
    shard_number: int, step: StepCounter | None, examples: FineTuningExamples, partition_count: int
) -> Iterator[Any]:
    """Yields the output of `steps.hash_examples`, and counts the shard in the job's progress."""
    with doing_piece(step):
        yield from steps.hash_examples(shard_number, examples, partition_count)


def _count_partitions(reading_tally: Tally, examples: FineTuningExamples, settings: Settings) -> int:
    """Returns the number of partitions. It is 0 if reading failed, and then nothing is sent anywhere."""
    if reading_tally.failure_message(settings.max_bad_share):
        return 0
    text_bytes = reading_tally.lane_bytes.total() + examples.total_bytes
    key_bytes = BAND_BYTES * (reading_tally.read + examples.example_count)
    total_bytes = text_bytes + key_bytes
    count_if_small = -(-total_bytes // SMALL_PARTITION_BYTES)  # rounded up
    count_if_largest = -(-total_bytes // _MAX_PARTITION_BYTES)
    return max(min(count_if_small, _MAX_SMALL_PARTITIONS), count_if_largest)
