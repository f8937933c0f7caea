"""The one-run audit against a whole privacy curve (Mahloujifar et al. 2024, arXiv 2410.22235).

A run promises more than its one pair (ε, δ): it has a δ for every ε. Together they allow far fewer right guesses than
that pair does, so the same guesses refute a fault that the pair alone would let pass.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import optimize, special

from accounting import Mechanism, epsilon_of
from accounting.risk import PrivacyCurve, curve_of
from trainer.audit.statistics import CONFIDENCE

# The chance of an event with a user -> its least chance without them. The same holds with the two swapped.
LeastChance = Callable[[float], float]

# `noise_bound` searches from this share of the claimed noise to this many times it, and to within this factor.
_LEAST_NOISE_SHARE = 1 / 8
_MOST_NOISE_SHARE = 32.0
_NOISE_TOLERANCE = 1.02
# A Gaussian curve with this distance between its two means hides nobody.
_MAX_GAUSSIAN_DISTANCE = 40.0


class Guesses(NamedTuple):
    """How the game went: the number of canaries, of guesses about them, and of right ones."""

    canaries: int
    made: int
    right: int


class NoiseBound(NamedTuple):
    """The most noise that the guesses allow, as a share of the claimed noise, and the ε of a run with that much."""

    share: float
    epsilon: float


def rejects(curve: PrivacyCurve, guesses: Guesses) -> bool:
    """Returns whether a run with this curve would allow so many right guesses in at most one audit in twenty."""
    factors = np.exp(-curve.epsilons)
    return _rejects(lambda chance: float(np.max(factors * (chance - curve.deltas))), guesses)


def gaussian_epsilon_bound(guesses: Guesses, delta: float) -> float:
    """Returns the largest ε that the guesses reject, *assuming* that the run's curve is that of one Gaussian step.

    Only a run that samples every user at every step has that shape. For any other this is an estimate, and no bound.
    """

    def is_rejected(distance: float) -> bool:
        return _rejects(lambda chance: special.ndtr(special.ndtri(chance) - distance), guesses)

    distance = _last_rejected(is_rejected, 1e-4, _MAX_GAUSSIAN_DISTANCE, tolerance=1 + 1e-6)
    return 0.0 if distance is None else _gaussian_epsilon(distance, delta)


def noise_bound(mechanism: Mechanism, delta: float, guesses: Guesses) -> NoiseBound | None:
    """Returns how little noise the guesses show, *assuming* that nothing but the noise may differ from the mechanism.

    It is None if the guesses are too close to chance to reject any amount of noise.
    """

    def with_noise(share: float) -> Mechanism:
        # The count of adaptive clipping is part of σ, so it needs no scaling of its own.
        return dataclasses.replace(mechanism, noise_multiplier=share * mechanism.noise_multiplier, count_noise=None)

    def is_rejected(share: float) -> bool:
        return rejects(curve_of([with_noise(share)], delta), guesses)

    # A run with a tiny σ may be far from any that the guesses reject, so its search reaches further.
    most_share = _MOST_NOISE_SHARE / min(mechanism.noise_multiplier, 1.0)
    shares = (1.0, _LEAST_NOISE_SHARE) if is_rejected(1.0) else (most_share, 1.0)
    share = _last_rejected(is_rejected, *shares, _NOISE_TOLERANCE)
    return None if share is None else NoiseBound(share, epsilon_of(with_noise(share), delta))


def _rejects(least_chance: LeastChance, guesses: Guesses) -> bool:
    """The paper's recursion. It supposes that so many right guesses have a chance of 5%, and looks for a contradiction.

    For a canary picked at random, it keeps lower bounds on the chances of a right and of a wrong guess about it. Right
    guesses force wrong ones by the curve. Those lie in outcomes with one right guess fewer, which bring more right ones
    of their own, and so on down. The two chances cannot add up to more than the share of canaries that get a guess.
    """
    canaries, made, right = guesses
    chance_right = (1 - CONFIDENCE) * right / canaries
    chance_wrong = (1 - CONFIDENCE) * (made - right) / canaries
    for fewer in range(right - 1, -1, -1):
        forced_wrong = least_chance(chance_right) - chance_wrong
        if forced_wrong <= 0:
            break
        chance_right = min(1.0, chance_right + forced_wrong * fewer / (made - fewer))
        chance_wrong += forced_wrong
    return bool(chance_right + chance_wrong > made / canaries)


def _last_rejected(
    is_rejected: Callable[[float], bool], most_private: float, least_private: float, tolerance: float
) -> float | None:
    """Returns the least private value that is rejected, to within a factor, or None if even the most private is not."""
    if not is_rejected(most_private):
        return None
    rejected, accepted = most_private, least_private
    while max(rejected / accepted, accepted / rejected) > tolerance:
        middle = math.sqrt(rejected * accepted)
        rejected, accepted = (middle, accepted) if is_rejected(middle) else (rejected, middle)
    return rejected


def _gaussian_epsilon(distance: float, delta: float) -> float:
    """Returns the ε at `delta` of N(0, 1) against N(distance, 1)."""

    def excess_delta(epsilon: float) -> float:
        with_user = special.ndtr(distance / 2 - epsilon / distance)
        return with_user - math.exp(epsilon + special.log_ndtr(-distance / 2 - epsilon / distance)) - delta

    return float(optimize.brentq(excess_delta, 0, distance * (distance + 40))) if excess_delta(0) > 0 else 0.0
