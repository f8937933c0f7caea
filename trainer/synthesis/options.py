"""The options of `usertune synthesize`, which are checked before any model is loaded."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, field_validator, model_validator

from trainer.config import Positive, Section, Seed
from trainer.errors import TrainingError

DataFormat = Literal["jsonl", "csv", "parquet"]
MAX_COUNT = 10_000_000
_DEFAULT_OVERSAMPLE = 4


def check_format(name: str) -> DataFormat:
    """Returns the format with this name, or raises an error that lists them."""
    for data_format in get_args(DataFormat):
        if name == data_format:
            return data_format
    raise TrainingError(f"--format is {name!r}. Choose one of {', '.join(get_args(DataFormat))}.")


class SynthesisOptions(Section):
    """What to make. A resume may change none of it. Error messages use each field's name as the name of its flag."""

    count: Annotated[int, Field(ge=1, le=MAX_COUNT)]
    # Each label's share of the texts, in any scale.
    shares: dict[str, Annotated[float, Field(ge=0)]] | None
    # What the users' votes may cost, on top of the run.
    epsilon: Positive | None
    delta: Annotated[float, Field(gt=0, lt=1)] | None
    # How many texts are sampled for each one that is kept.
    oversample: Annotated[int, Field(ge=1, le=20)] | None
    embedder: str | None
    temperature: Positive
    top_p: Annotated[float, Field(gt=0, le=1)]
    top_k: Annotated[int, Field(ge=0)]
    repetition_penalty: Positive
    max_new_tokens: Annotated[int, Field(ge=1)] | None
    # It fixes the samples, and never the privacy noise.
    seed: Seed | None

    @field_validator("shares", mode="before")
    @classmethod
    def _read_shares(cls, shares: Any) -> Any:
        """Also takes text such as "negative=2,positive=1"."""
        if not isinstance(shares, str):
            return {str(label): share for label, share in shares.items()} if isinstance(shares, Mapping) else shares
        pairs = [pair.rpartition("=") for pair in shares.split(",")]
        by_label = {label.strip(): share for label, _, share in pairs}
        if "" in by_label or len(by_label) < len(pairs):
            raise ValueError("write each label once, as in negative=2,positive=1")
        return by_label

    @model_validator(mode="after")
    def _check_options_go_together(self) -> Self:
        for name in ("delta", "oversample", "embedder"):
            if getattr(self, name) is not None and self.epsilon is None:
                raise ValueError(f"--{name} is for the users' votes, so give --epsilon too, or leave it out")
        if self.shares is not None and not 0 < math.fsum(self.shares.values()) < math.inf:
            raise ValueError("--shares must give some label a share above 0")
        return self

    @property
    def samples_per_text(self) -> int:
        """How many texts are sampled for each one that is kept. Above 1, the users vote on which to keep."""
        return 1 if self.epsilon is None else self.oversample or _DEFAULT_OVERSAMPLE

    def given_shares(self, labels: Sequence[str]) -> list[float] | None:
        """Returns the share that was given for each of a model's labels, or None if none were given."""
        if self.shares is None:
            return None
        if not labels:
            raise TrainingError("This model was trained without `task.labels`, so leave out --shares.")
        shares = {label.casefold(): share for label, share in self.shares.items()}
        if len(shares) < len(self.shares) or shares.keys() != {label.casefold() for label in labels}:
            raise TrainingError(
                f"--shares must name each of the model's labels once: {', '.join(labels)}. A share may be 0."
            )
        return [shares[label.casefold()] for label in labels]
