"""Chooses the sizes of an ELS run and of a ULS run, by the noise that each leaves in the update (Charles et al. 2024).

G is the group size, the most examples of one user in a step. M is the *cohort size*, the expected number of users in a
ULS step. A step computes up to G · M gradients under ULS, and as many as the batch size under ELS.
"""

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, assert_never

from accounting.accountant import calibrate, epsilon
from accounting.sampling_method import SamplingMethod

# The cohort size that `choose_uls` starts from.
FIRST_COHORT_SIZE = 32


@dataclass(frozen=True)
class Facts:
    """What the planner takes to be true of the data. They may be noisy measurements, or assumptions.

    The fields are stored in files, so their names and their order must stay.
    """

    users: int
    # The median number of examples per user, which ELS takes as its group size.
    median_examples: int
    # The number of examples in ELS's pool, where each user keeps at most `median_examples`.
    pooled: int
    # For G = 1, 2, 4, ..., the median over users of the norm of the mean gradient of G of their examples: L(G).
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

    def scaled_by(self, factor: float) -> Self:
        """Returns the facts of a dataset with `factor` times as many users of the same kind."""
        return dataclasses.replace(self, users=round(self.users * factor), pooled=round(self.pooled * factor))


class Guarantee(NamedTuple):
    """An ε and the δ that goes with it."""

    epsilon: float
    delta: float


@dataclass(frozen=True)
class Budget:
    """What a run may spend: (`epsilon`, `delta`) of privacy in all, on `steps` steps of `gradients` examples each."""

    epsilon: float
    delta: float
    steps: int
    gradients: int
    # A second pair that the run must meet too, which is how a target risk is stated.
    room: Guarantee | None = None


@dataclass(frozen=True)
class Choice:
    """Settings for a run, with the noise multiplier that its budget requires."""

    method: SamplingMethod
    group_size: int
    # The expected number of units in a step: the batch size under ELS, and the cohort size under ULS.
    size: int
    # The number of units that they are sampled from.
    population: int
    noise_multiplier: float
    # The norm above which a unit's gradient is scaled down. It is the median norm of a unit.
    clip_norm: float

    @property
    def expected_noise(self) -> float:
        """The standard deviation of the noise in each entry of the mean gradient, on the gradient's own scale."""
        return self.noise_multiplier * self.clip_norm / self.size


def choose_els(facts: Facts, budget: Budget, max_batch_size: int | None = None) -> Choice:
    """Returns ELS's settings: the median number of examples as G, and the largest batch that the compute allows.

    The batch is no larger than `max_batch_size`, which defaults to the whole pool.
    """
    if not max_batch_size:
        max_batch_size = facts.pooled
    batch_size = min(budget.gradients, max_batch_size)
    return choice_for(SamplingMethod.ELS, facts.median_examples, batch_size, facts, budget)


def choose_uls(facts: Facts, budget: Budget, max_cohort_size: int | None = None) -> Choice:
    """Returns ULS's settings, found by the paper's Estimate-and-Double.

    It starts small, and doubles G or M, whichever leaves less noise, until neither can grow. The cohort is no larger
    than `max_cohort_size`, which defaults to all the users.
    """
    if not max_cohort_size:
        max_cohort_size = facts.users
    first_cohort_size = min(FIRST_COHORT_SIZE, budget.gradients, max_cohort_size)
    best = choice_for(SamplingMethod.ULS, 1, first_cohort_size, facts, budget)
    while True:
        # The larger cohort comes first, and so wins a tie.
        candidates = []
        larger_cohort = min(2 * best.size, max_cohort_size, budget.gradients // best.group_size)
        if larger_cohort > best.size:
            candidates.append(choice_for(SamplingMethod.ULS, best.group_size, larger_cohort, facts, budget))
        larger_group = 2 * best.group_size
        if larger_group in facts.norms and larger_group * best.size <= budget.gradients:
            candidates.append(choice_for(SamplingMethod.ULS, larger_group, best.size, facts, budget))
        if not candidates:
            return best
        best = min(candidates, key=lambda choice: choice.expected_noise)


def choice_for(method: SamplingMethod, group_size: int, size: int, facts: Facts, budget: Budget) -> Choice:
    """Returns the settings for this group size and this expected number of units in a step, with σ calibrated."""
    population = facts.population(method)
    rate = size / population
    units_per_user = method.units_per_user(group_size)
    limit = Guarantee(budget.epsilon, budget.delta)
    noise_multiplier = _cached_noise_multiplier(rate, units_per_user, budget.steps, limit, budget.room)
    clip_norm = facts.norms[method.examples_per_unit(group_size)]
    return Choice(method, group_size, size, population, noise_multiplier, clip_norm)


def noise_for_both(run: Mapping[str, Any], limit: Guarantee, room: Guarantee | None) -> float:
    """Returns the least σ with which a run meets the `limit`, and the `room` too. `run` has `calibrate`'s keywords."""
    noise = calibrate(**run, epsilon=limit.epsilon, delta=limit.delta)
    if room is None or epsilon(**run, noise_multiplier=noise, delta=room.delta) <= room.epsilon:
        return noise
    return max(noise, calibrate(**run, epsilon=room.epsilon, delta=room.delta))


@functools.lru_cache(maxsize=1024)
def _cached_noise_multiplier(
    rate: float, units_per_user: int, steps: int, limit: Guarantee, room: Guarantee | None
) -> float:
    """Returns the calibrated σ for any method in which a user has at most `units_per_user` units.

    The method and the group size affect ε only through that number, so the cache is keyed by it. One slow calibration
    then serves ULS at every G, and ELS at G = 1 too. It asks for ELS because there the group size is that very number.
    """
    run = {"method": SamplingMethod.ELS, "rate": rate, "group_size": units_per_user, "steps": steps}
    return noise_for_both(run, limit, room)
