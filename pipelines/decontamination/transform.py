"""The Beam transform that filters a corpus, in two rounds of the same three joins.

In each round, texts meet by key to propose pairs; each pair goes to where its witness lies and fetches the text;
and that text goes to where the accused document lies, to be compared exactly. The first round's witnesses are
the fine-tuning examples. The second's are the documents that the first left, so that no clean document goes for
resembling one that has gone itself.

Documents are spread over partitions by id, and keys by value. A worker holds one partition's documents or
buckets, and streams the rest past them. The number of partitions never changes the result.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import apache_beam as beam
import numpy as np
from upath import UPath

from pipelines.dataset import DataError
from pipelines.decontamination.buckets import Buckets, distinct, gather, scatter, table
from pipelines.decontamination.documents import Accusation, Documents, id_of, text_of, url_of
from pipelines.decontamination.examples import Examples
from pipelines.decontamination.keys import keys_of_examples, sketch
from pipelines.decontamination.matching import BAND_BYTES, BANDS, Witness
from pipelines.decontamination.removals import Removal, write_removals
from pipelines.partitioning import blocks
from pipelines.partitioning.packing import Entry
from pipelines.partitioning.partition import tag_tally
from pipelines.partitioning.tally import Tally, add_up
from pipelines.records.settings import Settings

# Partitions are small while there are few, so that every core has work, and then grow to a bound.
SMALL_PARTITION_BYTES = 8 << 20
_MANY_PARTITIONS = 256
_LARGEST_PARTITION_BYTES = 128 << 20
_HASHED_AT_ONCE = 1 << 14

# What a piece in a shuffle holds. CoGroupByKey would tell them apart too, but it loads a whole group.
_DOCUMENTS, _KEYS, _EXAMPLE_KEYS, _PAIRS, _ACCUSATIONS, _REMOVALS = range(6)

Piece = tuple[int, bytes]
Sent = tuple[int, Piece]  # to a partition
Group = tuple[int, Iterable[Piece]]


class Decontaminate(beam.PTransform):
    """Stands between `reading.ReadSource` and `partition.WriteShards`, and writes the removals into `record`."""

    def __init__(self, examples: Examples, domains: frozenset[str], settings: Settings, record: UPath) -> None:
        super().__init__()
        self._examples, self._domains, self._settings, self._record = examples, domains, settings, str(record)

    def expand(self, elements: beam.PCollection) -> beam.PCollection:
        examples = self._examples
        read = elements | "Set tallies apart" >> beam.Map(tag_tally).with_outputs("tally", main="blocks")
        total = read.tally | "Add up reading" >> beam.CombineGlobally(add_up)
        count = beam.pvalue.AsSingleton(total | "Plan partitions" >> beam.Map(_plan, examples, self._settings))

        hashed = read.blocks | "Hash documents" >> _step(_hash_documents, bool(examples.count), count, also="keys")
        shards = elements.pipeline | "List examples" >> beam.Create(range(examples.shards)) | beam.Reshuffle()
        example_keys = shards | "Hash examples" >> _step(_hash_examples, examples, count, also="tally")
        pairs = (hashed.keys, example_keys.main) | "Pair with examples" >> _Join(_pair_with_examples, examples)
        fetched = (pairs.main,) | "Fetch examples" >> _Join(_fetch_examples, examples, count, also="tally")
        screened = (hashed.main, fetched.main) | "Compare with examples" >> _Join(
            _screen, examples, self._domains, count, also="keys removals"
        )

        pairs = (screened.keys,) | "Pair documents" >> _Join(_pair_documents, count)
        accusations = (screened.main, pairs.main) | "Fetch documents" >> _Join(_fetch_documents, count)
        kept = (screened.main, screened.removals, accusations.main) | "Compare documents" >> _Join(
            _deduplicate, self._record, count
        )
        return (kept.main, total, example_keys.tally, fetched.tally) | "Join results" >> beam.Flatten()


def _step(function: Callable[..., Iterable[Any]], *arguments: Any, also: str = "") -> beam.PTransform:
    return beam.FlatMap(function, *arguments).with_outputs(*also.split(), main="main")


class _Join(beam.PTransform):
    """Calls `function` on all that the inputs sent to each partition."""

    def __init__(self, function: Callable[..., Iterable[Any]], *arguments: Any, also: str = "") -> None:
        super().__init__()
        self._step = _step(function, *arguments, also=also)

    def expand(self, inputs: Any) -> Any:
        merged = inputs | beam.Flatten()
        merged.element_type = beam.typehints.KV[int, beam.typehints.Tuple[int, bytes]]
        return merged | beam.GroupByKey() | "Apply" >> self._step


def _plan(total: Tally, examples: Examples, settings: Settings) -> int:
    """The number of partitions. It is 0 if reading failed, and then nothing is sent anywhere."""
    if total.failure(settings.max_bad_share):
        return 0
    size = total.lane_bytes.total() + examples.size + BAND_BYTES * (total.read + examples.count)
    return max(min(-(-size // SMALL_PARTITION_BYTES), _MANY_PARTITIONS), -(-size // _LARGEST_PARTITION_BYTES))


def _pieces(group: Iterable[Piece], kind: int) -> Iterator[bytes]:
    return (data for held, data in group if held == kind)


def _items(group: Iterable[Piece], kind: int) -> Iterator[Any]:
    return (item for data in _pieces(group, kind) for item in blocks.unpack(data))


def _send_rows(kind: int, rows: np.ndarray, places: np.ndarray) -> Iterator[Sent]:
    return ((place, (kind, data)) for place, data in scatter(rows, places))


def _send_items(kind: int, items: Iterable[tuple[int, int, Any]]) -> Iterator[Sent]:
    """Takes each item after its partition and its size, and holds about a block of them at a time."""
    waiting: dict[int, list[Any]] = defaultdict(list)
    held = 0
    for place, size, item in items:
        waiting[place].append(item)
        if (held := held + size) >= 4 * blocks.BLOCK_BYTES:
            yield from ((place, (kind, blocks.pack(waiting.pop(place)))) for place in list(waiting))
            held = 0
    yield from ((place, (kind, blocks.pack(some))) for place, some in waiting.items())


def _tagged(tag: str, elements: Iterable[Any]) -> Iterator[Any]:
    return (beam.pvalue.TaggedOutput(tag, element) for element in elements)


def _size(entry: Entry) -> int:
    return len(entry[2][0][0])


def _hash_documents(block: bytes, has_examples: bool, count: int) -> Iterator[Any]:
    if not count:
        return
    entries = blocks.unpack(block)
    ids = np.array([id_of(entry) for entry in entries], np.uint64)
    bands, rows = sketch(ids, list(map(text_of, entries)), list(map(url_of, entries)), every_key=has_examples)
    yield from _tagged("keys", _send_rows(_KEYS, rows, rows[:, 0] % count))
    # The bands go along for the second round, which is cheaper than hashing again.
    places = zip((ids % count).tolist(), entries, bands.astype("<u8"), strict=True)
    yield from _send_items(_DOCUMENTS, ((place, _size(entry), (entry, own.tobytes())) for place, entry, own in places))


def _hash_examples(shard: int, examples: Examples, count: int) -> Iterator[Any]:
    try:
        witnesses = examples.read(shard)
        while count and (some := list(itertools.islice(witnesses, _HASHED_AT_ONCE))):
            rows = keys_of_examples(some)
            yield from _send_rows(_EXAMPLE_KEYS, rows, rows[:, 0] % count)
    except DataError as error:
        yield beam.pvalue.TaggedOutput("tally", Tally(error=str(error)))


def _pair_with_examples(group: Group, examples: Examples) -> Iterator[Sent]:
    buckets = Buckets(gather(_pieces(group[1], _EXAMPLE_KEYS)))
    for rows in gather(_pieces(group[1], _KEYS)):
        pairs = distinct(buckets.pairs(rows))
        yield from _send_rows(_PAIRS, pairs, examples.shards_of(pairs[:, 0]))


def _accuse(group: Iterable[Piece], fetch: Callable[[int], Witness], count: int) -> Iterator[Sent]:
    """Sends each witness once to each partition that holds documents paired with it."""

    def accusations() -> Iterator[tuple[int, int, Accusation]]:
        for pairs in gather(_pieces(group, _PAIRS)):
            accused: dict[int, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
            for witness_id, id in distinct(pairs).tolist():
                accused[witness_id][id % count].append(id)
            for witness in map(fetch, accused):
                for place, ids in accused[witness.id].items():
                    yield place, len(witness.text) + 8 * len(ids), (witness, ids)

    return _send_items(_ACCUSATIONS, accusations())


def _fetch_examples(group: Group, examples: Examples, count: int) -> Iterator[Any]:
    shard, pieces = group
    wanted = {id for pairs in gather(_pieces(pieces, _PAIRS)) for id in np.unique(pairs[:, 0]).tolist()}
    try:
        held = {witness.id: witness for witness in examples.read(shard) if witness.id in wanted}
        yield from _accuse(pieces, held.__getitem__, count)
    except DataError as error:
        yield beam.pvalue.TaggedOutput("tally", Tally(error=str(error)))


def _screen(group: Group, examples: Examples, domains: frozenset[str], count: int) -> Iterator[Any]:
    place, pieces = group
    bands: dict[bytes, bytes] = {}

    def entries() -> Iterator[Entry]:
        for entry, own in _items(pieces, _DOCUMENTS):
            bands[entry[1]] = own
            yield entry

    documents = Documents(entries())
    documents.exclude(domains)
    for data in _pieces(pieces, _ACCUSATIONS):
        documents.compare_with_examples(blocks.unpack(data), examples)

    left = documents.staying()
    yield from _send_items(_DOCUMENTS, ((place, _size(entry), entry) for entry in left))
    keys = np.frombuffer(b"".join(bands[entry[1]] for entry in left), "<u8")
    rows = table(keys, np.array([id_of(entry) for entry in left], np.uint64).repeat(BANDS))
    yield from _tagged("keys", _send_rows(_KEYS, rows, keys % count))
    yield from _tagged("removals", _send_items(_REMOVALS, ((place, 512, one) for one in documents.removals())))


def _pair_documents(group: Group, count: int) -> Iterator[Sent]:
    buckets = Buckets(gather(_pieces(group[1], _KEYS)))
    for rows in gather(_pieces(group[1], _KEYS)):
        pairs = buckets.pairs(rows)
        pairs = distinct(pairs[pairs[:, 0] < pairs[:, 1]])  # of two that are alike, the lower id stays
        yield from _send_rows(_PAIRS, pairs, pairs[:, 0] % count)


def _fetch_documents(group: Group, count: int) -> Iterator[Sent]:
    documents = Documents(_items(group[1], _DOCUMENTS))
    return _accuse(group[1], documents.witness, count)


def _deduplicate(group: Group, record: str, count: int) -> Iterator[bytes | Tally]:
    place, pieces = group
    documents = Documents(_items(pieces, _DOCUMENTS))
    for data in _pieces(pieces, _ACCUSATIONS):
        documents.compare_with_documents(blocks.unpack(data))
    kept = _send_items(_DOCUMENTS, ((place, _size(entry), entry) for entry in documents.staying()))
    yield from (block for _, (_, block) in kept)
    removals: list[Removal] = [*_items(pieces, _REMOVALS), *documents.removals()]
    if removals:
        write_removals(record, place, count, removals)
        yield Tally(dropped=Counter(removal["reason"] for removal in removals))
