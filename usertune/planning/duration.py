"""Estimates how long a run takes, from the device's speed and the length of the rows."""

import math
from typing import NamedTuple

from trainer.training.timing import Speed
from usertune.planning.recipes import RunSizes

# Starting Python, preparing a small table, loading the model for each stage, accounting, and writing the report. It is
# a constant because the time that preparing really took depends on the private data, and so may not shape the run.
_FIXED_SECONDS = 45.0
# The rows that are scored come in about this many shapes.
_SCORED_SHAPES = 4
# A row that holds one user's examples for the private score is padded to a multiple of this.
_SCORED_ROW_MULTIPLE = 64


class Scoring(NamedTuple):
    """How much is scored after training."""

    evaluated_examples: int
    privately_scored_users: int
    # A classifier's private score needs the release alone, and a language model's also the starting model.
    privately_scored_models: int


def seconds_for(speed: Speed, sizes: RunSizes, examples_per_user: float, row_length: float, scoring: Scoring) -> float:
    """Returns the time of a whole run in which a drawn user gives this many examples, of this mean padded length."""
    per_step = sizes.cohort_size * examples_per_user * row_length * speed.gradient_per_token + speed.overhead_per_step
    return sizes.steps * per_step + seconds_beside_steps(speed, row_length, scoring)


def seconds_beside_steps(speed: Speed, row_length: float, scoring: Scoring) -> float:
    """Returns the time of all but the steps: starting, compiling and scoring."""
    tokens = 2 * scoring.evaluated_examples * row_length
    tokens += scoring.privately_scored_models * scoring.privately_scored_users * user_row_length(row_length)
    compiling = speed.compiling_steps + _SCORED_SHAPES * speed.compiling_scores
    return _FIXED_SECONDS + compiling + tokens * speed.scoring_per_token


def user_row_length(row_length: float) -> int:
    """Returns the tokens of the row in which the private score takes one example of one user."""
    return _SCORED_ROW_MULTIPLE * math.ceil(row_length / _SCORED_ROW_MULTIPLE)
