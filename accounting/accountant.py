"""Finds one of ε, the noise multiplier σ, δ and the number of steps from the other three, and a run's risk.

The other arguments are the fields of `Mechanism`. ELS needs its true `group_size`, and under ULS it makes no
difference. With `bands`, `rate` is still the average rate.
Each answer errs on the safe side: ε, δ, σ and the risk upward, and the number of steps downward.
"""

import dataclasses
import math
from collections.abc import Sequence
from decimal import ROUND_CEILING, Context

from accounting.bands import check_bands
from accounting.composition import MAX_NOISE, MAX_STEPS, MIN_NOISE, composed_pld, epsilon_of
from accounting.mechanism import Mechanism
from accounting.precision import max_accountable_steps, min_accountable_delta
from accounting.risk import curve_of
from accounting.sampling_method import sampling_method
from accounting.search import find_threshold
from accounting.validation import AccountingError, check_count, check_delta, check_positive, check_rate

# The smallest target that `calibrate` accepts.
MIN_EPSILON = 1e-3
# The significant digits of a calibrated noise multiplier.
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
    bands: int = 1,
) -> float:
    """Returns an upper bound on a run's ε at `delta`, for adding or removing all the data of one user.

    ELS needs its true `group_size`. Under ULS it makes no difference.
    """
    mechanism = _mechanism_to_account(
        method=method,
        rate=rate,
        group_size=group_size,
        steps=steps,
        noise_multiplier=noise_multiplier,
        noise_schedule=noise_schedule,
        bands=bands,
    )
    return epsilon_of(mechanism, delta)


def risk(
    *,
    method: str,
    rate: float,
    group_size: int = 1,
    steps: int,
    noise_multiplier: float,
    delta: float,
    noise_schedule: Sequence[float] = (),
    bands: int = 1,
) -> dict[str, float]:
    """Returns upper bounds on the share of a run's users that any attacker can detect.

    The keys are "0.001", "0.01" and "0.1": the share of the people outside the data whom the attacker wrongly accuses.
    """
    mechanism = _mechanism_to_account(
        method=method,
        rate=rate,
        group_size=group_size,
        steps=steps,
        noise_multiplier=noise_multiplier,
        noise_schedule=noise_schedule,
        bands=bands,
    )
    return curve_of([mechanism], delta).with_point(epsilon_of(mechanism, delta), delta).risk()


def calibrate(
    *,
    method: str,
    rate: float,
    group_size: int = 1,
    steps: int,
    epsilon: float,
    delta: float,
    noise_schedule: Sequence[float] = (),
    bands: int = 1,
) -> float:
    """Returns the smallest noise multiplier, to within 0.1%, whose computed ε at `delta` is at most `epsilon`.

    It has NOISE_DIGITS significant digits, so the number that is printed is exactly the one that was checked.
    """
    # The search replaces this noise multiplier.
    mechanism = _mechanism_to_account(
        method=method,
        rate=rate,
        group_size=group_size,
        steps=steps,
        noise_multiplier=1.0,
        noise_schedule=noise_schedule,
        bands=bands,
    )
    check_positive("epsilon", epsilon)
    check_delta(delta)
    if epsilon < MIN_EPSILON:
        raise AccountingError(f"epsilon is {epsilon:g}, which cannot be reached: give at least {MIN_EPSILON}.")

    def epsilon_at(noise: float) -> float:
        return epsilon_of(dataclasses.replace(mechanism, noise_multiplier=round_up(noise, NOISE_DIGITS)), delta)

    start = _estimate_noise(mechanism, epsilon, delta)
    noise = find_threshold(epsilon_at, float(epsilon), start=start, low=MIN_NOISE, high=MAX_NOISE, tolerance=4e-4)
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


def delta(
    *,
    method: str,
    rate: float,
    group_size: int = 1,
    steps: int,
    noise_multiplier: float,
    epsilon: float,
    bands: int = 1,
) -> float:
    """Returns an upper bound on a run's δ at `epsilon`, for adding or removing all the data of one user."""
    mechanism = _mechanism_to_account(
        method=method, rate=rate, group_size=group_size, steps=steps, noise_multiplier=noise_multiplier, bands=bands
    )
    check_positive("epsilon", epsilon)
    min_delta = min_accountable_delta(min(mechanism.steps, MAX_STEPS))
    # A PLD is built for some δ. Whatever is read from it is an upper bound, but a tight one only near that δ or above.
    # So build it again for a smaller δ, until the answer is well above that δ or no smaller one can be accounted.
    built_for_delta = 1e-3
    while True:
        bound = float(composed_pld([mechanism], built_for_delta).get_delta_for_epsilon(epsilon))
        if bound >= 5 * built_for_delta or built_for_delta <= min_delta:
            return min(bound, 1.0)
        built_for_delta = max(bound / 10, min_delta)


def steps(
    *,
    method: str,
    rate: float,
    group_size: int = 1,
    noise_multiplier: float,
    epsilon: float,
    delta: float,
    bands: int = 1,
) -> int:
    """Returns the largest number of steps that costs at most (`epsilon`, `delta`).

    It is 0 if one step costs more, and never above the largest number that can be accounted at `delta`.
    """
    check_count("bands", bands)
    # A round of all the turns costs what one plain step at their rate does.
    (one_step,) = _mechanism_to_account(
        method=method, rate=rate, group_size=group_size, steps=bands, noise_multiplier=noise_multiplier, bands=bands
    ).segments()
    check_positive("epsilon", epsilon)
    check_delta(delta)
    if epsilon_of(one_step, delta) > epsilon:
        return 0
    max_steps = min(MAX_STEPS, max_accountable_steps(delta))

    # The search needs a function that falls, and ε rises with the steps. So the search is over 1 / steps.
    def steps_at(reciprocal: float) -> int:
        return max(1, min(math.floor(1 / reciprocal), max_steps))

    def epsilon_at(reciprocal: float) -> float:
        return epsilon_of(dataclasses.replace(one_step, steps=steps_at(reciprocal)), delta)

    min_reciprocal = find_threshold(
        epsilon_at, float(epsilon), start=0.01, low=1 / (max_steps + 1), high=1, tolerance=0.1 / max_steps
    )
    return bands * (1 if min_reciprocal is None else steps_at(min_reciprocal))


def default_delta(users: int) -> float:
    """Returns the δ for a run that names none: N^-1.1 for N users.

    That is below 1 / N, a δ so large that even publishing all the data of one random user would meet it.
    """
    check_count("users", users, minimum=2)
    return float(int(users) ** -1.1)


def round_up(value: float, digits: int = 4) -> float:
    """Returns the smallest number with `digits` significant digits that is at least `value`.

    Use it to print an ε or a σ, which must never be shown as less than was computed.
    """
    # Through repr, which reads back as the same float, so that 0.1 (slightly above 1/10 in binary) stays 0.1.
    return float(Context(prec=digits, rounding=ROUND_CEILING).create_decimal(repr(float(value))))


def _mechanism_to_account(
    *,
    method: str,
    rate: float,
    group_size: int,
    steps: int,
    noise_multiplier: float,
    noise_schedule: Sequence[float] = (),
    bands: int = 1,
) -> Mechanism:
    """Returns a mechanism that costs what any run with these settings costs. It is not one to train with."""
    check_rate(rate)
    check_count("steps", steps)
    check_bands(bands, rate, steps)
    return Mechanism(
        method=sampling_method(method),
        rate=rate,
        divisor=1,  # Dividing the noised sum is post-processing, so every divisor gives the same ε.
        group_size=group_size,
        noise_multiplier=noise_multiplier,
        steps=steps,
        noise_schedule=tuple(noise_schedule),
        band_coefficients=(1.0, *[0.0] * (bands - 1)) if bands > 1 else (),  # All with a norm of 1 cost the same.
    )


def _estimate_noise(mechanism: Mechanism, epsilon: float, delta: float) -> float:
    """Returns a σ to start the search from. It takes the run for a single Gaussian step, which is fair for large σ."""
    # The sensitivity of that step is how far one user can move its output.
    sensitivity = mechanism.units_per_user * mechanism.rate * math.sqrt(min(mechanism.steps * mechanism.bands, 1e18))
    return max(0.7, sensitivity * math.sqrt(-2 * math.log(delta)) / epsilon)
