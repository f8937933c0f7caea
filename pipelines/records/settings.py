"""Defines the settings that apply to every source."""

from dataclasses import dataclass
from datetime import date

from pipelines.dataset import DataError
from pipelines.dataset.example import format_date
from pipelines.records.dates import BadDate, parse_date

# The default size of the validation split and of the test split, for data with users and for a public corpus.
USER_HOLDOUT_SHARE = 0.05
PUBLIC_HOLDOUT_SHARE = 0.02
SPLIT_RULES = ("user", "date", "example")
# The lowest and the highest value that each numeric setting may have.
_ALLOWED_RANGES = {
    "validation_share": (0, 1),
    "test_share": (0, 1),
    "max_bad_share": (0, 1),
    "max_examples_per_user": (1, 10_000_000),
    "max_bytes_per_user": (1, 1 << 30),
    "shard_bytes": (1, 1 << 32),
}


@dataclass(frozen=True)
class Settings:
    """How a dataset is split, capped and sharded. Each field is an option, and is kept in the manifest."""

    validation_share: float
    test_share: float
    max_bad_share: float = 0.01  # the share of records that may be malformed before the job fails
    max_examples_per_user: int = 1_000_000
    max_bytes_per_user: int = 256 << 20  # a user is one protobuf message, which holds at most 2 GiB
    shard_bytes: int = 64 << 20
    split_by: str | None = None  # one of SPLIT_RULES; None means as the source says, or else by user
    validation_from: str | None = None  # the first moment of the split, spelled as the examples' dates are
    test_from: str | None = None

    def __post_init__(self) -> None:
        self._check_ranges()
        self._check_splits()

    def _check_ranges(self) -> None:
        for name, (low, high) in _ALLOWED_RANGES.items():
            value = getattr(self, name)
            if not low <= value <= high:
                raise DataError(f"--{name.replace('_', '-')} is {value}. Set it from {low} to {high:,}.")

    def _check_splits(self) -> None:
        if self.validation_share + self.test_share >= 1:
            raise DataError("--validation-share and --test-share leave nothing to train on. Lower them.")
        if self.split_by not in (None, *SPLIT_RULES):
            raise DataError(f"There is no --split-by {self.split_by!r}. Choose one of {', '.join(SPLIT_RULES)}.")
        splits_by_date = self.split_by == "date"
        has_boundary = bool(self.validation_from or self.test_from)
        if splits_by_date != has_boundary:
            raise DataError("--split-by date goes with --test-from, --validation-from or both. Give all or none.")
        if splits_by_date and (self.validation_share or self.test_share):
            raise DataError("--validation-share and --test-share do not apply to --split-by date. Leave them out.")
        if self.validation_from and self.test_from and self.validation_from >= self.test_from:
            raise DataError("--validation-from is not before --test-from. Set it to an earlier date.")


def parse_split_boundary(option: str, value: str | date | None) -> str | None:
    """Returns the first moment of a split, spelled as the examples' dates are, or None if `option` was not given."""
    if value is None:
        return None
    try:
        if moment := parse_date(str(value)):
            return format_date(moment)
        raise BadDate("it is blank")
    except BadDate as error:
        raise DataError(f"{option}: {error}. Write the date as in 2024-01-31.") from None
