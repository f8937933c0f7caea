"""The private file beside a plan: its latest survey, and all that its surveys have cost."""

from typing import Literal

from pydantic import BaseModel

from accounting.planner import Facts
from trainer.config import PlanningConfig

FORMAT_VERSION = 1

# How the data was read: privately, exactly and for free, or through a public proxy dataset.
Reading = Literal["private", "uncharged", "proxy"]


class Survey(BaseModel):
    """The answers of one survey."""

    reading: Reading
    # A hash of the data, the model and the tuning. While it stays the same, the answers can be used again.
    subject: str
    facts: Facts
    # The names of the noisy answers that may be far off.
    doubts: list[str] = []


class Census(BaseModel):
    """The answers that a plan from a recipe rests on. See `trainer.survey.census`."""

    # Of the dataset.
    fingerprint: str
    users: int
    # The mean over users of an example's tokens, padded as in training, and a hash of the task that it was found for.
    mean_row_length: float | None = None
    lengths_subject: str | None = None


class SurveyHistory(BaseModel):
    """What `usertune plan` remembers from one call to the next."""

    format_version: int = FORMAT_VERSION
    survey: Survey | None = None
    census: Census | None = None
    spent: PlanningConfig = PlanningConfig()
    # The SHA-256 of the plan as it was last written, which shows whether someone has edited it since.
    written: str | None = None
    # That of the file that it replaced, which is still there if `plan` was killed at that moment.
    replaced: str | None = None

    def with_charges(self, more: PlanningConfig) -> "SurveyHistory":
        """Returns the history with `more` added to what was spent. Nothing counts twice."""
        return self.model_copy(update={"spent": self.spent.merged_with(more)})

    def with_survey(self, survey: Survey, cost: PlanningConfig) -> "SurveyHistory":
        """Returns the history with a new survey in place of the last. The cost of both stays."""
        return self.with_charges(cost).model_copy(update={"survey": survey})
