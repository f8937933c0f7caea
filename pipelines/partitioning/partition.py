"""The Beam transform that groups examples by user and writes the shards, with one shuffle."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import apache_beam as beam
from upath import UPath

from pipelines.dataset.example import encode_feature, features_after_text, wrap_features
from pipelines.dataset.shard import UserExamples, write_shard
from pipelines.partitioning.blocks import pack, unpack
from pipelines.partitioning.layout import assign_splits, choose_shard, count_shards, splits_in_lane
from pipelines.partitioning.selection import EncodedRecord, RecordSelector
from pipelines.partitioning.tally import TALLY_FILE, Tally, add_tallies
from pipelines.records.settings import Settings
from pipelines.runners.staging import GroupAndApply, take_block

ShardKey = tuple[str, int, int]  # a lane (see `layout`), a shard's number and the lane's count of shards


class WriteShards(beam.PTransform):
    """Writes the shards into `folder`, and last the job's tally. It takes the output of `packing.pack_records`."""

    def __init__(self, settings: Settings, folder: UPath, public: bool) -> None:
        super().__init__()
        self._settings = settings
        self._folder = str(folder)
        self._public = public

    def expand(self, elements: beam.PCollection) -> beam.PCollection:
        """Counts the shards from the tallies, sends each record to its user's shard, and writes each shard."""
        tagged = elements | "Set tallies apart" >> beam.Map(tag_tally).with_outputs("tally", main="blocks")
        reading_tally = tagged.tally | "Add up reading" >> beam.CombineGlobally(add_tallies)
        shard_counts = reading_tally | "Plan shards" >> beam.Map(_count_shards_unless_failed, self._settings)
        routed_blocks = tagged.blocks | "Route" >> beam.FlatMap(_route_to_shards, beam.pvalue.AsSingleton(shard_counts))
        empty_blocks = shard_counts | "List shards" >> beam.FlatMap(_send_empty_blocks)
        written = (routed_blocks, empty_blocks) | "Write shards" >> GroupAndApply(
            _select_and_write,
            *(self._settings, self._folder, self._public),
            title="Writing the shards",
            pair_type=tuple[ShardKey, bytes],
        )
        return (
            (reading_tally, written.main)
            | "Join tallies" >> beam.Flatten()
            | "Add up" >> beam.CombineGlobally(add_tallies)
            | "Write tally" >> beam.Map(_write_tally, self._folder)
        )


def tag_tally(element: Any) -> Any:
    """Sends a `Tally` to the output "tally", and any other element to the main output."""
    return beam.pvalue.TaggedOutput("tally", element) if isinstance(element, Tally) else element


def _count_shards_unless_failed(reading_tally: Tally, settings: Settings) -> dict[str, int]:
    """Returns lane -> its number of shards. It is empty if reading failed, and then no shard is written."""
    if reading_tally.failure_message(settings.max_bad_share):
        return {}
    return count_shards(reading_tally.lane_bytes, settings)


def _route_to_shards(block: Any, shard_counts: dict[str, int]) -> Iterator[tuple[ShardKey, bytes]]:
    """Divides a block into one block for each shard that its users belong to."""
    if not shard_counts:
        return
    entries_by_shard = defaultdict(list)
    for entry in unpack(take_block(block)):
        lane, user_hash, _ = entry
        shard_count = shard_counts[lane]
        entries_by_shard[lane, choose_shard(user_hash, shard_count), shard_count].append(entry)
    for shard_key, entries in entries_by_shard.items():
        yield shard_key, pack(entries)


def _send_empty_blocks(shard_counts: dict[str, int]) -> Iterator[tuple[ShardKey, bytes]]:
    """Yields an empty block for every shard, so that one without users is written and the numbering has no gaps."""
    for lane, shard_count in shard_counts.items():
        for shard_number in range(shard_count):
            yield (lane, shard_number, shard_count), pack([])


def _select_and_write(
    shard: tuple[ShardKey, Iterable[bytes]], settings: Settings, folder: str, public: bool
) -> Iterator[Tally]:
    """Writes this shard of each of the lane's splits, and yields the tally of what was kept and dropped."""
    (lane, shard_number, shard_count), blocks = shard
    tally = Tally()
    users_by_split = _select_and_split(lane, blocks, settings, tally)
    for split, users in users_by_split.items():
        tally.shards[split] = [write_shard(UPath(folder), split, shard_number, shard_count, users, public=public)]
    yield tally


def _select_and_split(
    lane: str, blocks: Iterable[bytes], settings: Settings, tally: Tally
) -> dict[str, list[UserExamples]]:
    """Returns split -> its users in order of hash, each deduplicated and capped. Counts the records in `tally`."""
    selectors: dict[bytes, RecordSelector] = defaultdict(
        lambda: RecordSelector(settings.max_examples_per_user, settings.max_bytes_per_user)
    )
    for block in blocks:
        for _, user_hash, record in unpack(block):
            selectors[user_hash].add(record)

    users_by_split: dict[str, list[UserExamples]] = {split: [] for split in splits_in_lane(lane)}
    for user_hash in sorted(selectors):
        records = selectors.pop(user_hash).finish(tally.dropped, tally.capped)
        examples, dates = _serialize_examples(records, tally)
        if not examples:  # not even one fitted the caps
            continue
        examples_by_split = defaultdict(list)
        for example, split in zip(examples, assign_splits(lane, user_hash, dates, settings), strict=True):
            examples_by_split[split].append(example)
        for split, examples_in_split in examples_by_split.items():
            users_by_split[split].append((user_hash, examples_in_split))
    return users_by_split


def _serialize_examples(records: list[EncodedRecord], tally: Tally) -> tuple[list[bytes], list[str]]:
    """Returns the records' serialized examples and the date of each. Counts the rows and the features in `tally`."""
    serialized = []
    dates = []
    feature_counts = tally.features
    rows_kept = 0
    for examples, date, url, rows in records:
        rows_kept += rows
        date_and_url = b""
        if date:
            date_and_url += encode_feature("date", date)
            feature_counts["date"] += len(examples)
        if url:
            date_and_url += encode_feature("url", url)
            feature_counts["url"] += len(examples)
        # The pieces of a record differ only in their text.
        for name, value in features_after_text(examples[0]).items():
            feature_counts[name] += len(examples)
            if name == "label":
                tally.contents.count_label(value, len(examples))
            elif name == "messages":
                turns = json.loads(value)
                tally.contents.count_chat([turn["role"] for turn in turns], len(examples))
                tally.tool_calls += len(examples) * sum(len(turn.get("tool_calls", ())) for turn in turns)
        for example in examples:
            serialized.append(wrap_features(example + date_and_url))
            dates.append(date)
    tally.kept += rows_kept
    return serialized, dates


def _write_tally(tally: Tally, folder: str) -> None:
    (UPath(folder) / TALLY_FILE).write_bytes(tally.model_dump_json().encode())
