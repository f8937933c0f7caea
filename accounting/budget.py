"""The two other ways round: δ for an ε, and the steps that a budget allows."""

import dataclasses
import math

from accounting.composition import MAX_STEPS, composed_pld, epsilon_of
from accounting.mechanism import Mechanism
from accounting.precision import least_delta, most_steps
from accounting.sampling_method import sampling_method
from accounting.search import least_meeting
from accounting.validation import check_delta, check_positive


def delta(
    *, method: str, rate: float, group_size: int = 1, steps: int, noise_multiplier: float, epsilon: float
) -> float:
    """An upper bound on the user-level δ at `epsilon`."""
    mechanism = Mechanism(sampling_method(method), rate, 1, group_size, noise_multiplier, steps)
    check_positive("epsilon", epsilon)
    # Every answer is a bound, but a tight one only near the δ that the distribution was built for, or above.
    floor, aim = least_delta(min(mechanism.steps, MAX_STEPS)), 1e-3
    while True:
        bound = float(composed_pld([mechanism], aim).get_delta_for_epsilon(epsilon))
        if bound >= 5 * aim or aim <= floor:
            return min(bound, 1.0)
        aim = max(bound / 10, floor)


def steps(
    *, method: str, rate: float, group_size: int = 1, noise_multiplier: float, epsilon: float, delta: float
) -> int:
    """The most steps that cost at most (`epsilon`, `delta`), up to as many as can be accounted. It may be 0."""
    one_step = Mechanism(sampling_method(method), rate, 1, group_size, noise_multiplier, 1)
    check_positive("epsilon", epsilon)
    check_delta(delta)
    if epsilon_of(one_step, delta) > epsilon:
        return 0
    limit = min(MAX_STEPS, most_steps(delta))

    def count(reciprocal: float) -> int:
        return max(1, min(math.floor(1 / reciprocal), limit))

    def epsilon_at(reciprocal: float) -> float:
        return epsilon_of(dataclasses.replace(one_step, steps=count(reciprocal)), delta)

    found = least_meeting(epsilon_at, float(epsilon), start=0.01, low=1 / (limit + 1), high=1, tolerance=0.1 / limit)
    return count(found or 1)
