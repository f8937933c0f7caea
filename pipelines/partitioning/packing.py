"""Packs the records that a source yields into blocks for the shuffle, and counts them."""

from collections.abc import Iterable, Iterator

from pipelines.dataset import DataError
from pipelines.dataset.example import encode_feature, encode_structure, format_date
from pipelines.dataset.shard import hash_user
from pipelines.partitioning import blocks
from pipelines.partitioning.layout import choose_lane
from pipelines.partitioning.selection import EncodedRecord
from pipelines.partitioning.tally import Tally
from pipelines.records.record import EXCLUDED, NO_DATE, Dropped, Record
from pipelines.records.settings import Settings

BlockEntry = tuple[str, bytes, EncodedRecord]  # a lane (see `layout`), a user's hash and one of their records


def pack_records(
    results: Iterable[Record | Dropped],
    settings: Settings,
    excluded_users: frozenset[bytes] = frozenset(),
    file: str = "",
) -> Iterator[bytes | Tally]:
    """Yields blocks of `BlockEntry`, and last the tally of all the results.

    It drops the records of excluded users and, in a split by date, those without a date. If reading `results` raises a
    DataError, the tally carries its message. `file` is where malformed records are said to be, unless they name one.
    """
    tally = Tally()
    lane_bytes = tally.lane_bytes
    rows_packed = 0
    entries: list[BlockEntry] = []
    block_bytes = 0
    try:
        for result in results:
            if isinstance(result, Dropped):
                tally.count_dropped(result, file)
                continue
            # A public document has no user, so its text stands in for one. Its copies then meet in one shard, and
            # never end up in two splits.
            user_hash = hash_user(result.text if result.user is None else result.user)
            if user_hash in excluded_users:
                tally.erased.add(user_hash.hex())
                tally.count_dropped(Dropped(EXCLUDED, rows=result.rows))
                continue
            if result.date is None and settings.split_by == "date":
                tally.count_dropped(Dropped(NO_DATE, rows=result.rows))
                continue

            split_hash = user_hash if result.split_key is None else hash_user(result.split_key)
            lane = choose_lane(split_hash, result.split, settings)
            encoded = _encode_record(result)
            entries.append((lane, user_hash, encoded))
            rows_packed += result.rows
            record_bytes = sum(map(len, encoded[0]))  # of its examples
            lane_bytes[lane] += record_bytes
            block_bytes += record_bytes
            if block_bytes >= blocks.BLOCK_BYTES:
                yield blocks.pack(entries)
                entries = []
                block_bytes = 0
    except DataError as error:
        tally.error = str(error)
    tally.read += rows_packed
    if entries:
        yield blocks.pack(entries)
    yield tally


def _encode_record(record: Record) -> EncodedRecord:
    structure = encode_structure(record)
    texts = record.pieces if record.pieces else [record.text]
    examples = tuple([encode_feature("text", text) + structure for text in texts])
    date = format_date(record.date) if record.date else ""
    return examples, date, record.url or "", record.rows
