"""A release's privacy.json: what it cost, as a list of charges that a stranger can account again."""

import datetime
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field
from upath import UPath

from trainer.files import read_versioned
from trainer.models.locate import ADAPTER_WEIGHTS, WEIGHTS
from trainer.privacy.charges import Charge, Cost
from trainer.run_paths import STATEMENT_FILE

# The version of every new statement. Each version only added fields, whose defaults mean what the one before did.
# Version 3 was an adapter's. In version 4 the card has a part that its owner may change, and a charge may be a sweep's.
# Only that version can describe synthetic data.
FORMAT_VERSION = 4
SCORE_FORMAT_VERSION = 2
_FIRST_VERSION_WITH_OWNERS_PART = 4


class PrivateScore(BaseModel):
    """A noised score on held-out users, each of whom counts equally. With too few users it has no figures."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    format_version: int = SCORE_FORMAT_VERSION
    split: str
    # The noised number of users who were scored.
    users: int | None = None
    # For a language model, how far the loss per token lies below the starting model's.
    loss_gain: float | None = None
    # For a classifier, in percent.
    accuracy: float | None = None
    majority_accuracy: float | None = None
    macro_f1: float | None = None
    # The standard deviation that the privacy noise gives `loss_gain` or `accuracy`.
    noise: float | None = None

    def rounded(self) -> "PrivateScore":
        """Returns the score with four digits in each figure. In an older one, the noise did not hide the last ones."""
        figures = {name: float(f"{value:.4g}") for name, value in self if isinstance(value, float)}
        return self.model_copy(update=figures)


class SyntheticData(BaseModel):
    """What a release of synthetic texts holds, and how they were made. None of it is an exact fact of the real data."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    file: str
    count: int
    # How many texts have each label, and where those shares came from.
    labels: dict[str, int]
    shares: Literal["equal", "given", "votes"] | None
    # How many ran out of tokens before the model ended them.
    cut: int
    # How many were sampled. If that is more than `count`, the users voted on this many clusters of them.
    sampled: int
    clusters: int | None
    # The hub's name for the model that the clusters rest on. A local path is left out.
    embedder: str | None
    sampling: dict[str, int | float]


class Statement(Cost):
    """The total cost of a release, with the charges behind it. All of it is public."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    format_version: int = FORMAT_VERSION
    # The day on which the run began. The day on which it ended would show its run time, which depends on the data.
    date: datetime.date | None = None
    # The version of usertune that wrote the release.
    usertune_version: str | None = None
    adjacency: str
    # Those of the runs that it started from and of its planning and its score, and last that of its training.
    charges: list[Charge]
    not_covered: list[str]
    score: PrivateScore | None = None
    settings: dict[str, Any]
    # The SHA-256 of each other file in the release, by name. It leaves out the owner's description.
    files: dict[str, str]
    # In the adapter/ of a release, the SHA-256 of that release's merged weights. The two are one release.
    merged_weights: str | None = Field(default=None, exclude_if=lambda weights: weights is None)
    # In a release of synthetic data. Its charges are those of its model, and then that of any votes.
    synthetic: SyntheticData | None = Field(default=None, exclude_if=lambda data: data is None)

    @property
    def has_owners_part(self) -> bool:
        """Whether the release has a place for its owner's description: a file, and a part of its card."""
        return self.format_version >= _FIRST_VERSION_WITH_OWNERS_PART

    @property
    def lineage(self) -> list[Charge]:
        """The charges as a run that starts from this release inherits them: the last names the weights it made."""
        if self.synthetic:  # Its model's charges name their weights already.
            return list(self.charges)
        weights_hash = self.files.get(WEIGHTS) or self.merged_weights or self.files.get(ADAPTER_WEIGHTS)
        last = [charge.model_copy(update={"weights": weights_hash}) for charge in self.charges[-1:]]
        return [*self.charges[:-1], *last]


def read_statement(release: UPath) -> Statement:
    """Returns a release's statement as it stands. `verification` checks it."""
    return read_versioned(release / STATEMENT_FILE, Statement, FORMAT_VERSION)
