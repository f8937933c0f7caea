"""One point of a sweep's grid: a value for each hyperparameter that the sweep varies."""

from typing import NamedTuple

from accounting import SamplingMethod
from trainer.config import PrivacyMethod, sampling_of


class ResultCategory(NamedTuple):
    """What a sweep reports one result for. Of the grid points in a category, it chooses the best."""

    method: PrivacyMethod
    epsilon: float | None
    budget: int


class GridPoint(NamedTuple):
    """The hyperparameters of a run and its repeats. A run without privacy has no ε, group size or clip norm.

    The fields are stored in files by position, and printed by name, so their order and their names must stay.
    """

    method: PrivacyMethod
    epsilon: float | None
    # The compute budget: how many examples' gradients one step may take.
    budget: int
    # The most examples of one user in a step, or "median".
    group_size: int | str | None
    learning_rate: float
    clip_norm: float | None

    @property
    def category(self) -> ResultCategory:
        """The category in which this point competes."""
        return ResultCategory(self.method, self.epsilon, self.budget)

    @property
    def sampling(self) -> SamplingMethod | None:
        """The sampling method, or None for a run without privacy."""
        return sampling_of(self.method)

    @property
    def expected_units(self) -> int:
        """The cohort size or batch size at which a step uses the compute budget, so that the methods compare fairly."""
        if self.sampling is None or not isinstance(self.group_size, int):
            return self.budget
        return self.budget // self.sampling.examples_per_unit(self.group_size)

    def run_name(self, repeat: int) -> str:
        """Returns the folder name of one repeat, such as "uls-eps8-budget64-g2-lr0.01-clip1-repeat1"."""
        value_by_label = {
            "eps": self.epsilon,
            "budget": self.budget,
            "g": self.group_size,
            "lr": self.learning_rate,
            "clip": self.clip_norm,
            "repeat": repeat,
        }
        parts: list[str] = [self.method]
        for label, value in value_by_label.items():
            if isinstance(value, float):
                parts.append(f"{label}{value:.15g}")
            elif value:
                parts.append(f"{label}{value}")
        return "-".join(parts)
