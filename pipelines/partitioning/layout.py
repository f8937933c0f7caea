"""Decides the split and the shard of each example. The split depends on its own user's data alone.

Users travel through the job in lanes, and each lane has its own shards. A lane is normally one split. If a user may be
in several splits, all users share the lane ALL_SPLITS, so that each is deduplicated and capped as a whole, and only
then divided among the splits.

A user's hash stands in for random numbers: its first half chooses the shard, and its second half the split.
"""

from collections.abc import Mapping, Sequence

from pipelines.dataset.manifest import SPLITS
from pipelines.records.settings import Settings

ALL_SPLITS = "all"


def choose_lane(user_hash: bytes, source_split: str | None, settings: Settings) -> str:
    """Returns the lane of a user's record. `source_split` is the split that the source names for it, if any."""
    if settings.split_by in ("date", "example"):
        return ALL_SPLITS
    if source_split and settings.split_by is None:
        return source_split
    position = int.from_bytes(user_hash[8:16], "big")
    if position < settings.test_share * 2**64:
        return "test"
    if position >= (1 - settings.validation_share) * 2**64:
        return "validation"
    return "train"


def splits_in_lane(lane: str) -> Sequence[str]:
    """Returns the splits that the lane's examples may end up in."""
    return SPLITS if lane == ALL_SPLITS else (lane,)


def assign_splits(lane: str, user_hash: bytes, dates: Sequence[str], settings: Settings) -> list[str]:
    """Returns the split of each of one user's examples. `dates` has an entry for each example, "" if it has no date."""
    if lane != ALL_SPLITS:
        return [lane] * len(dates)
    if settings.split_by == "date":
        return [_split_of_date(date, settings) for date in dates]
    return _split_within_user(user_hash, len(dates), settings)


def _split_of_date(date: str, settings: Settings) -> str:
    if settings.test_from and date >= settings.test_from:
        return "test"
    if settings.validation_from and date >= settings.validation_from:
        return "validation"
    return "train"


def _split_within_user(user_hash: bytes, example_count: int, settings: Settings) -> list[str]:
    """Returns the split of each example, holding out the user's last ones. At least one stays in train."""
    # Rounding up or down by the user's hash keeps the overall shares right when most users have few examples.
    rounding_offset = int.from_bytes(user_hash[8:12], "big") / 2**32
    held_out_share = settings.test_share + settings.validation_share
    held_out_count = min(int(example_count * held_out_share + rounding_offset), example_count - 1)
    test_count = min(int(example_count * settings.test_share + rounding_offset), held_out_count)
    validation_count = held_out_count - test_count
    train_count = example_count - held_out_count
    return ["train"] * train_count + ["validation"] * validation_count + ["test"] * test_count


def count_shards(lane_bytes: Mapping[str, int], settings: Settings) -> dict[str, int]:
    """Returns lane -> its number of shards: its bytes over `shard_bytes`, rounded up.

    The bytes are those of the examples before duplicates and caps are removed, without their dates and URLs.
    This depends on the text that was read and not on the files or the workers, so that the output does not either.
    """
    return {lane: -(-size // settings.shard_bytes) for lane, size in lane_bytes.items()}


def choose_shard(user_hash: bytes, shard_count: int) -> int:
    """Returns the number of the user's shard.

    Shards cover consecutive ranges of hashes, so the users have the same order however many shards there are.
    """
    return (int.from_bytes(user_hash[:8], "big") * shard_count) >> 64
