"""The closed set of sampling methods, and everything that depends on which one a run uses.

A *unit* is what is sampled and clipped as one. Callers ask a method or a mechanism about its units, and do not
compare its name. Code that must differ by method uses `match` with `assert_never`, so that mypy lists each
place that a new method has to fill in.
"""

from enum import StrEnum
from typing import Literal, assert_never

from accounting.validation import AccountingError


class SamplingMethod(StrEnum):
    """How a step's units are drawn (Charles et al. 2024, arXiv 2407.07737)."""

    # User-level sampling: a unit is one user, with up to `group_size` of their examples.
    ULS = "uls"
    # Example-level sampling: a unit is one example, from a pool in which each user has at most `group_size`.
    ELS = "els"

    def units_per_user(self, group_size: int) -> int:
        """Returns the most units that one user can have in one step. This is what ε depends on."""
        match self:
            case SamplingMethod.ULS:
                return 1
            case SamplingMethod.ELS:
                return group_size
            case _:
                assert_never(self)

    def examples_per_unit(self, group_size: int) -> int:
        """Returns the most examples whose mean gradient is clipped as one unit."""
        return group_size // self.units_per_user(group_size)

    @property
    def unit_name(self) -> Literal["user", "example"]:
        """What one unit is."""
        match self:
            case SamplingMethod.ULS:
                return "user"
            case SamplingMethod.ELS:
                return "example"
            case _:
                assert_never(self)

    @property
    def size_key(self) -> Literal["cohort_size", "batch_size"]:
        """The config key that holds the expected number of units in a step."""
        match self:
            case SamplingMethod.ULS:
                return "cohort_size"
            case SamplingMethod.ELS:
                return "batch_size"
            case _:
                assert_never(self)

    @property
    def default_group_size(self) -> int | Literal["median"]:
        """The group size of a user-level run that names none."""
        match self:
            case SamplingMethod.ULS:
                return 1
            case SamplingMethod.ELS:
                return "median"
            case _:
                assert_never(self)

    @property
    def group_size_affects_epsilon(self) -> bool:
        """Whether the accountant needs the true group size."""
        return self.units_per_user(2) > 1


def sampling_method(name: object) -> SamplingMethod:
    """Returns the method of that name. Any other name is refused, and never taken for one of them."""
    if not isinstance(name, str) or name not in list(SamplingMethod):
        names = " or ".join(repr(method.value) for method in SamplingMethod)
        raise AccountingError(f"method is {name!r}: give {names}.")
    return SamplingMethod(name)
