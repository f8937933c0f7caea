"""The Beam transforms that group examples by user and write the shards, with one shuffle."""

import errno
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import apache_beam as beam
from upath import UPath

from pipelines.dataset.example import encode_feature, names_after_text, wrap_features
from pipelines.dataset.shard import Group, write_shard
from pipelines.partitioning.blocks import pack, unpack
from pipelines.partitioning.layout import divide, shard_counts, shard_of, splits_in
from pipelines.partitioning.packing import packed
from pipelines.partitioning.selection import Item, Selection
from pipelines.partitioning.tally import TALLY_FILE, Tally, add_up
from pipelines.records.settings import Settings

_NOT_WORTH_RETRYING = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES}
_BATCH = 2000

ShardKey = tuple[str, int, int]  # a lane, a shard's number and the lane's count of shards


class Pack(beam.PTransform):
    """Turns `Record` and `Dropped` elements, one for each input record, into what `WriteShards` takes."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self._settings = settings

    def expand(self, results: beam.PCollection) -> beam.PCollection:
        return results | beam.BatchElements(_BATCH, _BATCH) | beam.FlatMap(packed, self._settings)


class WriteShards(beam.PTransform):
    """Takes the blocks and tallies of `packing.packed`. Writes the shards into `folder`, and last the job's tally."""

    def __init__(self, settings: Settings, folder: UPath, public: bool) -> None:
        super().__init__()
        self._settings, self._folder, self._public = settings, str(folder), public

    def expand(self, elements: beam.PCollection) -> beam.PCollection:
        settings, folder = self._settings, self._folder
        read = elements | "Set tallies apart" >> beam.Map(tag_tally).with_outputs("tally", main="blocks")
        total = read.tally | "Add up reading" >> beam.CombineGlobally(add_up)
        plan = total | "Plan shards" >> beam.Map(_plan, settings)
        routed = read.blocks | "Route" >> beam.FlatMap(_route, beam.pvalue.AsSingleton(plan))
        seeds = plan | "List shards" >> beam.FlatMap(_seed_every_shard)
        written = (
            (routed, seeds)
            | "Join seeds" >> beam.Flatten()
            | "Group by shard" >> beam.GroupByKey()
            | "Write shards" >> beam.Map(_write, settings, folder, self._public)
        )
        return (
            (total, written)
            | "Join tallies" >> beam.Flatten()
            | "Add up" >> beam.CombineGlobally(add_up)
            | "Write tally" >> beam.Map(_write_tally, folder)
        )


def tag_tally(element: Any) -> Any:
    return beam.pvalue.TaggedOutput("tally", element) if isinstance(element, Tally) else element


def _plan(total: Tally, settings: Settings) -> dict[str, int]:
    return {} if total.failure(settings.max_bad_share) else shard_counts(total.lane_bytes, settings)


def _route(block: bytes, counts: dict[str, int]) -> Iterator[tuple[ShardKey, bytes]]:
    by_shard = defaultdict(list)
    for entry in unpack(block) if counts else ():
        lane, user, _ = entry
        by_shard[lane, shard_of(user, counts[lane]), counts[lane]].append(entry)
    for key, entries in by_shard.items():
        yield key, pack(entries)


def _seed_every_shard(counts: dict[str, int]) -> Iterator[tuple[ShardKey, bytes]]:
    """A shard that gets no user is still written, so the numbering has no gaps."""
    for lane, count in counts.items():
        for number in range(count):
            yield (lane, number, count), pack([])


def _write(shard: tuple[ShardKey, Iterable[bytes]], settings: Settings, folder: str, public: bool) -> Tally:
    (lane, number, count), blocks = shard
    users: dict[bytes, Selection] = defaultdict(
        lambda: Selection(settings.max_examples_per_user, settings.max_bytes_per_user)
    )
    for block in blocks:
        for _, user, item in unpack(block):
            users[user].add(item)
    tally = Tally()
    groups: dict[str, list[Group]] = {split: [] for split in splits_in(lane)}
    for user in sorted(users):
        examples, dates = _examples(users.pop(user).finish(tally.dropped, tally.capped), tally)
        by_split = defaultdict(list)
        for example, split in zip(examples, divide(lane, user, dates, settings) if dates else (), strict=True):
            by_split[split].append(example)
        for split, members in by_split.items():
            groups[split].append((user, members))
    try:
        for split, in_split in groups.items():
            tally.shards[split] = [write_shard(UPath(folder), split, number, count, in_split, public=public)]
    except OSError as error:
        if error.errno not in _NOT_WORTH_RETRYING:
            raise
        tally.error = f"Cannot write to {UPath(folder).parent}: {error.strerror}. Choose another --out."
    return tally


def _examples(items: list[Item], tally: Tally) -> tuple[list[bytes], list[str]]:
    """The serialized examples of these records, and the date of each. Counts them in `tally`."""
    examples, dates, features, kept = [], [], tally.features, 0
    for texts, date, url, rows in items:
        kept += rows
        extras = b""
        for name, value in (("date", date), ("url", url)) if date or url else ():
            if value:
                extras += encode_feature(name, value)
                features[name] += len(texts)
        for name in names_after_text(texts[0]):
            features[name] += len(texts)
        for text in texts:
            examples.append(wrap_features(text + extras))
            dates.append(date)
    tally.kept += kept
    return examples, dates


def _write_tally(tally: Tally, folder: str) -> None:
    (UPath(folder) / TALLY_FILE).write_bytes(tally.model_dump_json().encode())
