"""ε for a noise multiplier, and the noise multiplier for an ε."""

import dataclasses
import math
from collections.abc import Sequence

from accounting.composition import MAX_NOISE, MIN_NOISE, epsilon_of
from accounting.errors import AccountingError
from accounting.mechanism import Mechanism
from accounting.rounding import round_up
from accounting.sampling_method import sampling_method
from accounting.search import least_meeting
from accounting.validation import check_count, check_delta, check_positive

MIN_EPSILON = 1e-3
NOISE_DIGITS = 5


def epsilon(
    *,
    method: str,
    rate: float,
    group_size: int = 1,
    steps: int,
    noise_multiplier: float,
    delta: float,
    noise_schedule: Sequence[float] = (),
) -> float:
    """An upper bound on the user-level ε. ELS needs its true `group_size`; under ULS it does not enter."""
    # Dividing is post-processing, so any divisor gives the same ε.
    mechanism = Mechanism(
        sampling_method(method), rate, 1, group_size, noise_multiplier, steps, noise_schedule=tuple(noise_schedule)
    )
    return epsilon_of(mechanism, delta)


def calibrate(
    *,
    method: str,
    rate: float,
    group_size: int = 1,
    steps: int,
    epsilon: float,
    delta: float,
    noise_schedule: Sequence[float] = (),
) -> float:
    """The least noise multiplier, to 0.1%, whose computed ε is at most `epsilon`.

    It has NOISE_DIGITS significant digits, so the number printed is the very one that was checked.
    """
    mechanism = Mechanism(
        sampling_method(method), rate, 1, group_size, 1.0, steps, noise_schedule=tuple(noise_schedule)
    )
    check_positive("epsilon", epsilon)
    check_delta(delta)
    if epsilon < MIN_EPSILON:
        raise AccountingError(f"epsilon is {epsilon:g}, which cannot be reached: give at least {MIN_EPSILON}.")

    def epsilon_at(noise: float) -> float:
        return epsilon_of(dataclasses.replace(mechanism, noise_multiplier=round_up(noise, NOISE_DIGITS)), delta)

    start = _rough_noise(mechanism, epsilon, delta)
    noise = least_meeting(epsilon_at, float(epsilon), start=start, low=MIN_NOISE, high=MAX_NOISE, tolerance=4e-4)
    if noise is None:
        raise AccountingError(
            f"epsilon is {epsilon:g}, which cannot be reached with a noise multiplier up to {MAX_NOISE:g}: "
            "raise epsilon, or lower the rate, the group size or the steps."
        )
    if noise == MIN_NOISE:
        raise AccountingError(
            f"epsilon {epsilon:g} at delta {delta:g} is met with next to no noise, so it protects no one "
            "who is sampled: lower epsilon or delta."
        )
    return round_up(noise, NOISE_DIGITS)


def default_delta(users: int) -> float:
    """N^-1.1: below 1 / N, at which publishing one random user's data would be allowed."""
    check_count("users", users, least=2)
    return float(int(users) ** -1.1)


def _rough_noise(mechanism: Mechanism, epsilon: float, delta: float) -> float:
    """Where the search starts: the run taken as one Gaussian mechanism, which is fair for large noise."""
    sensitivity = mechanism.units_per_user * mechanism.rate * math.sqrt(min(mechanism.steps, 1e18))
    return max(0.7, sensitivity * math.sqrt(-2 * math.log(delta)) / epsilon)
