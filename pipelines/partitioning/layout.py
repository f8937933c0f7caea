"""Decides the split and the shard of each example, from its own user's data alone."""

from collections.abc import Mapping, Sequence

from pipelines.dataset.manifest import SPLITS
from pipelines.records.settings import Settings

# Users travel in lanes, each with its own shards. A lane is a split, or this one for all three:
# a user who may be in several splits is deduplicated and capped whole, and divided afterwards.
ALL_SPLITS = "all"


def lane_of(user: bytes, named_split: str | None, settings: Settings) -> str:
    if settings.split_by in ("date", "example"):
        return ALL_SPLITS
    if named_split and settings.split_by is None:
        return named_split
    position = int.from_bytes(user[8:16], "big")
    if position < settings.test_share * 2**64:
        return "test"
    if position >= (1 - settings.validation_share) * 2**64:
        return "validation"
    return "train"


def splits_in(lane: str) -> Sequence[str]:
    return SPLITS if lane == ALL_SPLITS else (lane,)


def divide(lane: str, user: bytes, dates: Sequence[str], settings: Settings) -> list[str]:
    """The split of each of one user's examples, given their dates."""
    if lane != ALL_SPLITS:
        return [lane] * len(dates)
    if settings.split_by == "date":
        return [_split_at(date, settings) for date in dates]
    # Rounding up or down by the user's hash keeps the overall shares right when most users are small.
    luck, total = int.from_bytes(user[8:12], "big") / 2**32, len(dates)
    held_out = min(int(total * (settings.test_share + settings.validation_share) + luck), total - 1)
    test = min(int(total * settings.test_share + luck), held_out)
    return ["train"] * (total - held_out) + ["validation"] * (held_out - test) + ["test"] * test


def _split_at(date: str, settings: Settings) -> str:
    if settings.test_from and date >= settings.test_from:
        return "test"
    return "validation" if settings.validation_from and date >= settings.validation_from else "train"


def shard_counts(lane_bytes: Mapping[str, int], settings: Settings) -> dict[str, int]:
    """Follows from the text read, not from the files or the workers, so that the output does too."""
    return {lane: -(-size // settings.shard_bytes) for lane, size in lane_bytes.items()}


def shard_of(user: bytes, count: int) -> int:
    """Shards cover consecutive ranges of hashes, so users have one order however many shards there are."""
    return int.from_bytes(user[:8], "big") * count >> 64
