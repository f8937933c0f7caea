"""Chooses between ELS and ULS, and their sizes, by the noise that each leaves in the update (Charles et al. 2024)."""

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self, assert_never

from accounting.accountant import calibrate
from accounting.sampling_method import SamplingMethod

FIRST_COHORT = 32


@dataclass(frozen=True)
class Facts:
    """What the planner takes to be true of the data.

    `norms` maps G = 1, 2, 4, ... to L(G), the median norm of a user's gradient averaged over G examples.
    `pooled` counts the examples when each user keeps at most `median_examples`.
    """

    users: int
    median_examples: int
    pooled: int
    norms: Mapping[int, float]

    def population(self, method: SamplingMethod) -> int:
        """Returns the number of units that `method` samples from."""
        match method:
            case SamplingMethod.ULS:
                return self.users
            case SamplingMethod.ELS:
                return self.pooled
            case _:
                assert_never(method)

    def times(self, factor: float) -> Self:
        """More users of the same kind."""
        return dataclasses.replace(self, users=round(self.users * factor), pooled=round(self.pooled * factor))


@dataclass(frozen=True)
class Budget:
    epsilon: float
    delta: float
    steps: int
    gradients: int


@dataclass(frozen=True)
class Choice:
    """`size` is the expected batch or cohort, drawn from `population` examples or users."""

    method: SamplingMethod
    group_size: int
    size: int
    population: int
    noise_multiplier: float
    clip_norm: float

    @property
    def noise(self) -> float:
        """The standard deviation of each entry of the mean gradient, in the gradient's own units."""
        return self.noise_multiplier * self.clip_norm / self.size


def choose_els(facts: Facts, budget: Budget, largest_batch: int | None = None) -> Choice:
    size = min(budget.gradients, largest_batch or facts.pooled)
    return choice_for(SamplingMethod.ELS, facts.median_examples, size, facts, budget)


def choose_uls(facts: Facts, budget: Budget, largest_cohort: int | None = None) -> Choice:
    """Estimate-and-Double: doubles G or M, whichever leaves less noise, until the compute is spent."""
    largest_cohort = largest_cohort or facts.users
    best = choice_for(SamplingMethod.ULS, 1, min(FIRST_COHORT, budget.gradients, largest_cohort), facts, budget)
    while True:
        group_size, size = best.group_size, best.size
        larger_cohort = min(2 * size, largest_cohort, budget.gradients // group_size)
        moves = [(group_size, larger_cohort)] if larger_cohort > size else []
        if 2 * group_size in facts.norms and 2 * group_size * size <= budget.gradients:
            moves.append((2 * group_size, size))
        if not moves:
            return best
        best = min(
            (choice_for(SamplingMethod.ULS, *move, facts, budget) for move in moves), key=lambda choice: choice.noise
        )


def choice_for(method: SamplingMethod, group_size: int, size: int, facts: Facts, budget: Budget) -> Choice:
    population = facts.population(method)
    units, averaged = method.units_per_user(group_size), method.examples_per_unit(group_size)
    noise_multiplier = _calibrated(size / population, units, budget.steps, budget.epsilon, budget.delta)
    return Choice(method, group_size, size, population, noise_multiplier, facts.norms[averaged])


@functools.lru_cache(maxsize=1024)
def _calibrated(rate: float, units: int, steps: int, epsilon: float, delta: float) -> float:
    # ULS is accounted as ELS with one unit a user.
    return calibrate(method=SamplingMethod.ELS, rate=rate, group_size=units, steps=steps, epsilon=epsilon, delta=delta)
