"""What a worker does in each step of the filter, in the order in which `transform` connects the steps.

A document belongs to the partition `id % partition_count`, and a key to the partition `key % partition_count`. If
reading the corpus failed, `partition_count` is 0 and nothing is sent anywhere.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import apache_beam as beam
import numpy as np

from pipelines.dataset import DataError
from pipelines.decontamination.buckets import KeyBuckets, make_table, unique_rows
from pipelines.decontamination.documents import (
    DocumentPartition,
    QueryCandidates,
    features_of,
    hash_of,
    id_of,
    text_of,
    url_of,
)
from pipelines.decontamination.examples import FineTuningExamples
from pipelines.decontamination.keys import compute_example_keys, compute_keys
from pipelines.decontamination.matching import BANDS, QueryText
from pipelines.decontamination.parcels import (
    CANDIDATES,
    DOCUMENT_KEYS,
    DOCUMENTS,
    EXAMPLE_KEYS,
    PAIRS,
    REMOVALS,
    AddressedParcel,
    Delivery,
    Parcel,
    receive_batches,
    receive_items,
    receive_rows,
    send_items,
    send_rows,
)
from pipelines.decontamination.removals import Removal, write_removals
from pipelines.partitioning import blocks
from pipelines.partitioning.packing import BlockEntry
from pipelines.partitioning.tally import Tally
from pipelines.runners.staging import take_block

_EXAMPLES_HASHED_AT_ONCE = 1 << 14
_REMOVAL_BYTES = 512  # a rough size, which only decides when a parcel is full


def hash_documents(block: Any, has_examples: bool, partition_count: int) -> Iterator[Any]:
    """Sends each document of a block to its partition. If there are examples, its keys go to the output "keys"."""
    if not partition_count:
        return
    entries = blocks.unpack(take_block(block))
    ids = np.array([id_of(entry) for entry in entries], np.uint64)
    texts = [text_of(entry) for entry in entries]
    urls = [url_of(entry) for entry in entries]
    bands, key_table = compute_keys(ids, texts, urls, with_table=has_examples)
    yield from _tag("keys", send_rows(DOCUMENT_KEYS, key_table, key_table[:, 0] % partition_count))

    # The band keys travel with each document, since the second round needs them and hashing again costs more.
    partitions = (ids % partition_count).tolist()
    documents = (
        (partition, len(features_of(entry)), (entry, document_bands.tobytes()))
        for partition, entry, document_bands in zip(partitions, entries, bands.astype("<u8"), strict=True)
    )
    yield from send_items(DOCUMENTS, documents)


def hash_examples(shard_number: int, examples: FineTuningExamples, partition_count: int) -> Iterator[Any]:
    """Sends the keys of one shard of examples to their partitions. An error goes to the output "tally"."""
    if not partition_count:
        return
    try:
        queries = examples.read_shard(shard_number)
        while batch := list(itertools.islice(queries, _EXAMPLES_HASHED_AT_ONCE)):
            key_table = compute_example_keys(batch)
            yield from send_rows(EXAMPLE_KEYS, key_table, key_table[:, 0] % partition_count)
    except DataError as error:
        yield beam.pvalue.TaggedOutput("tally", Tally(error=str(error)))


def pair_with_examples(delivery: Delivery, examples: FineTuningExamples) -> Iterator[AddressedParcel]:
    """Finds the pairs (example, document) that share one of this partition's keys. Each goes to its example's shard."""
    _, parcels = delivery
    buckets = KeyBuckets(receive_rows(parcels, EXAMPLE_KEYS))
    for key_table in receive_rows(parcels, DOCUMENT_KEYS):
        pairs = unique_rows(buckets.find_pairs(key_table))
        yield from send_rows(PAIRS, pairs, examples.find_shards(pairs[:, 0]))


def fetch_examples(delivery: Delivery, examples: FineTuningExamples, partition_count: int) -> Iterator[Any]:
    """Reads one shard's paired examples, and sends each to its documents. An error goes to the output "tally"."""
    shard_number, parcels = delivery
    paired_ids: set[int] = set()
    for pairs in receive_rows(parcels, PAIRS):
        paired_ids.update(np.unique(pairs[:, 0]).tolist())
    try:
        query_by_id = {query.id: query for query in examples.read_shard(shard_number) if query.id in paired_ids}
        yield from send_items(CANDIDATES, _list_candidates(parcels, query_by_id.__getitem__, partition_count))
    except DataError as error:
        yield beam.pvalue.TaggedOutput("tally", Tally(error=str(error)))


def compare_with_examples(
    delivery: Delivery, examples: FineTuningExamples, domains: frozenset[str], partition_count: int
) -> Iterator[Any]:
    """Ends the first round: removes this partition's documents that are in an excluded domain or match an example.

    The documents that are left go to the main output, their band keys to "keys", and the removals to "removals".
    """
    partition, parcels = delivery
    bands_by_hash: dict[bytes, bytes] = {}

    def receive_entries() -> Iterator[BlockEntry]:
        for entry, bands in receive_items(parcels, DOCUMENTS):
            bands_by_hash[hash_of(entry)] = bands
            yield entry

    documents = DocumentPartition(receive_entries())
    documents.exclude_domains(domains)
    for candidates in receive_batches(parcels, CANDIDATES):
        documents.compare_with_examples(candidates, examples)

    kept = documents.list_kept()
    yield from _send_documents(partition, kept)
    keys = np.frombuffer(b"".join(bands_by_hash[hash_of(entry)] for entry in kept), "<u8")
    ids = np.array([id_of(entry) for entry in kept], np.uint64)
    key_table = make_table(keys, ids.repeat(BANDS))
    yield from _tag("keys", send_rows(DOCUMENT_KEYS, key_table, keys % partition_count))
    removals = ((partition, _REMOVAL_BYTES, removal) for removal in documents.list_removals())
    yield from _tag("removals", send_items(REMOVALS, removals))


def pair_documents(delivery: Delivery, partition_count: int) -> Iterator[AddressedParcel]:
    """Finds the pairs of documents that share one of this partition's keys. Each goes to its lower id's partition."""
    _, parcels = delivery
    buckets = KeyBuckets(receive_rows(parcels, DOCUMENT_KEYS))
    for key_table in receive_rows(parcels, DOCUMENT_KEYS):
        pairs = buckets.find_pairs(key_table)
        # The lower id is the query, so of two near-duplicates it is the one that stays.
        pairs = unique_rows(pairs[pairs[:, 0] < pairs[:, 1]])
        yield from send_rows(PAIRS, pairs, pairs[:, 0] % partition_count)


def fetch_documents(delivery: Delivery, partition_count: int) -> Iterator[AddressedParcel]:
    """Sends each of this partition's documents that is the query of a pair to the documents that it is paired with."""
    _, parcels = delivery
    documents = DocumentPartition(receive_items(parcels, DOCUMENTS))
    yield from send_items(CANDIDATES, _list_candidates(parcels, documents.as_query, partition_count))


def compare_documents(delivery: Delivery, removals_folder: str, partition_count: int) -> Iterator[bytes | Tally]:
    """Ends the second round: removes this partition's near-duplicates, and writes the removals of both rounds.

    Yields blocks of the documents to keep, and a tally of the removals.
    """
    partition, parcels = delivery
    documents = DocumentPartition(receive_items(parcels, DOCUMENTS))
    for candidates in receive_batches(parcels, CANDIDATES):
        documents.compare_with_documents(candidates)
    # The payloads of these parcels are just the blocks that `partition.WriteShards` takes.
    for _, (_, block) in _send_documents(partition, documents.list_kept()):
        yield block
    removals: list[Removal] = [*receive_items(parcels, REMOVALS), *documents.list_removals()]
    if removals:
        write_removals(removals_folder, partition, partition_count, removals)
        yield Tally(dropped=Counter(removal["reason"] for removal in removals))


def _list_candidates(
    parcels: Iterable[Parcel], fetch_query: Callable[[int], QueryText], partition_count: int
) -> Iterator[tuple[int, int, QueryCandidates]]:
    """Yields items for `send_items`: each paired query, with its candidates in one partition, for that partition.

    So within a table of pairs, a query's text goes to a partition once, however many candidates it has there.
    """
    for pairs in receive_rows(parcels, PAIRS):
        ids_by_query_and_partition: dict[int, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
        for query_id, document_id in unique_rows(pairs).tolist():
            ids_by_query_and_partition[query_id][document_id % partition_count].append(document_id)
        for query_id, ids_by_partition in ids_by_query_and_partition.items():
            query = fetch_query(query_id)
            for partition, document_ids in ids_by_partition.items():
                yield partition, len(query.text) + 8 * len(document_ids), (query, document_ids)


def _send_documents(partition: int, entries: Iterable[BlockEntry]) -> Iterator[AddressedParcel]:
    return send_items(DOCUMENTS, ((partition, len(features_of(entry)), entry) for entry in entries))


def _tag(output: str, elements: Iterable[Any]) -> Iterator[Any]:
    """Returns the elements, marked for one of the step's named outputs."""
    return (beam.pvalue.TaggedOutput(output, element) for element in elements)
