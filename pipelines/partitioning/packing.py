"""Turns a source's results into blocks for the shuffle, and counts them."""

from collections.abc import Iterable, Iterator

from pipelines.dataset import DataError
from pipelines.dataset.example import date_text, encode_feature, encode_structure
from pipelines.dataset.shard import hash_user
from pipelines.partitioning import blocks
from pipelines.partitioning.layout import lane_of
from pipelines.partitioning.selection import Item
from pipelines.partitioning.tally import Tally
from pipelines.records.record import EXCLUDED, NO_DATE, Dropped, Record
from pipelines.records.settings import Settings

Entry = tuple[str, bytes, Item]  # a lane, a user's hash and a record


def packed(
    results: Iterable[Record | Dropped], settings: Settings, excluded: frozenset[bytes] = frozenset(), file: str = ""
) -> Iterator[bytes | Tally]:
    """Blocks of entries, and last their tally, which carries any DataError that `results` raises."""
    tally, rows, size = Tally(), 0, 0
    lane_bytes = tally.lane_bytes
    entries: list[Entry] = []
    try:
        for result in results:
            if isinstance(result, Dropped):
                tally.drop(result, file)
                continue
            # A public document is its own group, so its copies meet, and never straddle two splits.
            user = hash_user(result.text if result.user is None else result.user)
            if user in excluded:
                tally.erased.add(user.hex())
                tally.drop(Dropped(EXCLUDED, rows=result.rows))
                continue
            if result.date is None and settings.split_by == "date":
                tally.drop(Dropped(NO_DATE, rows=result.rows))
                continue
            placed_by = user if result.split_key is None else hash_user(result.split_key)
            lane, item = lane_of(placed_by, result.split, settings), _item(result)
            entries.append((lane, user, item))
            rows += result.rows
            length = sum(map(len, item[0]))
            lane_bytes[lane] += length
            size += length
            if size >= blocks.BLOCK_BYTES:
                yield blocks.pack(entries)
                entries, size = [], 0
    except DataError as error:
        tally.error = str(error)
    tally.read += rows
    if entries:
        yield blocks.pack(entries)
    yield tally


def _item(record: Record) -> Item:
    structure = encode_structure(record.messages, record.label, record.fields)
    texts = tuple([encode_feature("text", text) + structure for text in record.pieces or [record.text]])
    return texts, date_text(record.date) if record.date else "", record.url or "", record.rows
