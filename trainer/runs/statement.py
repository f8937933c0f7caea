"""A release's privacy.json: what it cost, as a list of charges that a stranger can account again."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field
from upath import UPath

from trainer.files import read_versioned
from trainer.models.locate import ADAPTER_WEIGHTS, WEIGHTS
from trainer.privacy.charges import Charge, Cost
from trainer.run_paths import STATEMENT_FILE

# Version 2 added fields, all with defaults that mean what version 1 did.
FORMAT_VERSION = 2
# The statement of an adapter's folder. A reader of version 2 would not tell two releases of one run apart by it.
ADAPTER_FORMAT_VERSION = 3


class PrivateScore(BaseModel):
    """A noised score on held-out users, each of whom counts equally. With too few users it has no figures."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    format_version: int = FORMAT_VERSION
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


class Statement(Cost):
    """The total cost of a release, with the charges behind it. All of it is public."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    format_version: int = FORMAT_VERSION
    adjacency: str
    # Those of the runs that it started from and of its planning and its score, and last that of its training.
    charges: list[Charge]
    not_covered: list[str]
    score: PrivateScore | None = None
    settings: dict[str, Any]
    # The SHA-256 of each other file in the release, by name.
    files: dict[str, str]
    # In the adapter/ of a release, the SHA-256 of that release's merged weights. The two are one release.
    merged_weights: str | None = Field(default=None, exclude_if=lambda weights: weights is None)

    @property
    def lineage(self) -> list[Charge]:
        """The charges as a run that starts from this release inherits them: the last names the weights it made."""
        weights_hash = self.files.get(WEIGHTS) or self.merged_weights or self.files.get(ADAPTER_WEIGHTS)
        last = [charge.model_copy(update={"weights": weights_hash}) for charge in self.charges[-1:]]
        return [*self.charges[:-1], *last]


def read_statement(release: UPath) -> Statement:
    """Returns a release's statement as it stands. `verification` checks it."""
    return read_versioned(release / STATEMENT_FILE, Statement, ADAPTER_FORMAT_VERSION)
