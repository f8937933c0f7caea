"""The options of `usertune plan`, which are checked before any data is read or any privacy is spent."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError, model_validator

from accounting.composition import MAX_UNITS_PER_USER
from accounting.planner import FIRST_COHORT_SIZE, Facts, Guarantee
from trainer.config import Count, Positive, Section
from trainer.config_file import SectionT
from trainer.errors import TrainingError

# A plan also says what it would choose with this many times the users, and with this many times the compute.
WHAT_IF_USERS_FACTOR = 10
WHAT_IF_COMPUTE_FACTOR = 4
_MAX_SURVEYED_GROUP_SIZE = 64
# The usual default for δ follows from the number of users. A private survey's count is noisy, so that δ would be random
# too, and the stated value would not be a bound. A private plan therefore fixes δ before the survey.
DEFAULT_DELTA_OF_PRIVATE_PLAN = 1e-6


class PrivacyBudget(Section):
    """The privacy that planning and its run may spend together."""

    # A target: the share of the users that an attacker may detect, while wrongly accusing this share of the others.
    risk: float | None = None
    false_accusations: float | None = None
    # With a target risk, this is a ceiling. See `target_risk`.
    epsilon: Positive
    delta: Annotated[float, Field(gt=0, lt=1)] | None

    @property
    def target(self) -> tuple[float, float] | None:
        """The target risk and its share of false accusations, if there is one."""
        return (self.risk, self.false_accusations) if self.risk and self.false_accusations else None


class RunBudget(PrivacyBudget):
    """What a run may spend. Error messages use each field's name as the name of its flag."""

    minutes: Annotated[float, Field(gt=0, le=1e6)] | None
    gradients: Count | None

    @model_validator(mode="after")
    def _check_one_limit_on_compute(self) -> Self:
        if (self.minutes is None) == (self.gradients is None):
            raise ValueError("give either --minutes or --gradients")
        return self


class PlanOptions(PrivacyBudget):
    """What the user asked of the planner. Error messages use each field's name as the name of its flag."""

    data: str | None
    steps: Count
    # The compute budget: how many examples' gradients one step may take.
    budget: Count
    # The method to write, in place of the recommended one.
    method: Literal["els", "uls"] | None
    # The share of `epsilon` that a private survey spends.
    share: Annotated[float, Field(gt=0, lt=1)]
    # The expected number of users whose gradients a survey measures.
    sample_users: Count
    uncharged: bool
    proxy: str | None
    # The counts of the private dataset, where the user states them.
    users: Annotated[Count, Field(ge=2)] | None
    examples: Annotated[int, Field(ge=2)] | None
    median_examples: Count | None
    # Whether to take a new survey even if the last one still applies.
    again: bool
    # What a target risk leaves for training. The planner fills it in.
    room: Guarantee | None = None

    @model_validator(mode="after")
    def _check_one_source_of_facts(self) -> Self:
        if self.uncharged and (self.proxy or self.users):
            raise ValueError("--uncharged reads the dataset itself, so leave out --proxy and --users")
        if self.proxy and not self.users:
            raise ValueError("a proxy cannot tell how many users you have: give --users")
        if (self.examples or self.median_examples) and (self.proxy or not self.users):
            raise ValueError("--examples and --median-examples go with --users alone")
        if not (self.data or self.users):
            raise ValueError("give a dataset, or its counts with --users and --examples")
        if self.users and not self.proxy:
            if not self.examples:
                raise ValueError("give --examples too, or a --proxy dataset")
            # Half of the users have at least the median, and the others at least one example.
            median = self.median_examples if self.median_examples else 1
            if self.examples < self.users * (1 + median) / 2:
                raise ValueError("--examples is too few for these --users and their median")
        return self

    @property
    def reading(self) -> Literal["private", "uncharged", "proxy", "counts"]:
        """Where the facts about the data come from.

        - "private": a survey of the dataset with noisy answers, which spends part of ε.
        - "uncharged": an exact survey of the dataset, which the guarantee does not cover.
        - "proxy": an exact survey of a public dataset like it, scaled to the stated number of users.
        - "counts": the stated counts alone, with no survey.
        """
        if self.users:
            return "proxy" if self.proxy else "counts"
        return "uncharged" if self.uncharged else "private"

    @property
    def group_sizes_to_survey(self) -> list[int]:
        """The powers of two that ULS could take as its group size, even in the what-if with more compute.

        They end at a fixed limit, however large the compute budget is.
        """
        largest_affordable = max(1, WHAT_IF_COMPUTE_FACTOR * self.budget // FIRST_COHORT_SIZE)
        largest = min(_MAX_SURVEYED_GROUP_SIZE, largest_affordable)
        return [1 << power for power in range(largest.bit_length())]

    def facts_from_counts(self, identical_gradients: bool = False) -> Facts:
        """Returns the facts that follow from the stated counts, where one example's gradient has a norm of 1.

        A user's gradients are assumed to be independent, so that the mean of G of them has a norm of 1 / √G. With
        `identical_gradients` they are assumed to be all the same, so that averaging does not shorten them.
        """
        assert self.users and self.examples
        median = self.median_examples if self.median_examples else self.examples // self.users
        median = min(median, MAX_UNITS_PER_USER)
        # ELS keeps at most `median` examples of each user. Half of the users reach that cap, and the others are assumed
        # to lie evenly between 1 and the cap.
        pooled = min(self.examples, round(self.users * (3 * median + 1) / 4))
        norms: dict[int, float] = {}
        # Two more doublings than the budget allows, for the what-if with more compute.
        for power in range(self.budget.bit_length() + 2):
            group_size = 1 << power
            norms[group_size] = 1 if identical_gradients else 1 / math.sqrt(min(group_size, median))
        return Facts(self.users, median, pooled, norms)


def check_options(schema: type[SectionT], action: str = "plan", /, **options: Any) -> SectionT:
    """Returns the keywords as a `schema`, or raises an error that names the flag at fault, and else the `action`."""
    try:
        return schema(**options)
    except ValidationError as error:
        problem = error.errors()[0]
        reason = problem["msg"].removeprefix("Value error, ")
        if not problem["loc"]:  # The fault is in a combination of flags.
            raise TrainingError(f"Cannot {action}: {reason}.") from None
        flag = str(problem["loc"][0]).replace("_", "-")
        raise TrainingError(f"--{flag} is {problem['input']!r}: {reason[0].lower()}{reason[1:]}.") from None
