"""The privacy loss of whole runs.

Guarantee: if the mechanisms were fixed together beforehand, running them all is (ε, δ)-differentially private
for adding or removing one user, with ε = `composed_epsilon(mechanisms, δ)`. Every approximation raises δ(ε):

1. `mixture` gives the worst case of one step, and `discretization` rounds it pessimistically.
2. dp-accounting composes the steps by FFT, apart for adding and for removing, and the larger δ counts.
3. Whatever is cut off (rare counts, far outputs, the composed tails) counts as infinite loss.
4. So does a bound on the FFT's rounding error, from `precision`.
5. ε is a value at which δ(ε) was evaluated and found small enough.
"""

import functools
from collections.abc import Sequence

import numpy as np
from dp_accounting.pld.pld_pmf import DensePLDPmf
from dp_accounting.pld.privacy_loss_distribution import PrivacyLossDistribution

from accounting.discretization import GridLoss, addition_loss, removal_loss
from accounting.errors import AccountingError
from accounting.grid import choose_spacing, composed_points
from accounting.mechanism import Mechanism
from accounting.mixture import Mixture, binomial_mixture
from accounting.precision import MAX_POINTS, choose_precision
from accounting.search import least_meeting
from accounting.validation import check_delta

MIN_NOISE = 1e-6
MAX_NOISE = 1e8
MAX_STEPS = 10**7
MAX_UNITS = 2**14

_CUT_SHARE_OF_DELTA = 1e-5  # for each kind of cut
_GRID_ATTEMPTS = 4


def epsilon_of(mechanism: Mechanism, delta: float) -> float:
    """Returns an upper bound on one run's ε, for adding or removing all the data of one user."""
    return composed_epsilon([mechanism], delta)


def composed_epsilon(mechanisms: Sequence[Mechanism], delta: float) -> float:
    """An upper bound on the ε of mechanisms that were fixed together beforehand."""
    check_delta(delta)
    return _composed_epsilon(tuple(mechanisms), float(delta))


@functools.lru_cache(maxsize=1024)
def _composed_epsilon(mechanisms: tuple[Mechanism, ...], delta: float) -> float:
    # Not the library's get_epsilon_for_delta: it loops in Python, and its exp(-loss) underflows past 708.
    delta_at = composed_pld(mechanisms, delta).get_delta_for_epsilon
    if delta_at(0.0) <= delta:
        return 0.0
    epsilon = least_meeting(delta_at, delta, start=4.0, low=1e-9, high=1e30, tolerance=1e-7)
    if epsilon is None:
        raise AccountingError(f"delta is {delta:g}, and no finite epsilon meets it: raise delta.")
    return epsilon


def composed_pld(mechanisms: Sequence[Mechanism], delta: float) -> PrivacyLossDistribution:
    """A PLD whose δ(ε) is an upper bound at every ε, and tight where it is near `delta` or above."""
    check_delta(delta)
    mechanisms = [segment for mechanism in mechanisms for segment in mechanism.segments()]
    _check_limits(mechanisms)
    steps = [mechanism.steps for mechanism in mechanisms]
    float_type, rounding_allowance = choose_precision(steps, delta)
    truncation = _CUT_SHARE_OF_DELTA * delta / len(mechanisms)
    tail = step_tail(sum(steps), delta)
    mixtures, dropped = zip(*(step_mixture(mechanism, tail) for mechanism in mechanisms), strict=True)
    spacing, directions = _discretize(list(zip(mixtures, steps, strict=True)), delta, tail, truncation)

    def pmf(loss: GridLoss, extra_infinite_mass: float) -> DensePLDPmf:
        masses, infinite_mass = loss.masses.astype(float_type), loss.infinite_mass + extra_infinite_mass
        return DensePLDPmf(spacing, loss.first, masses, infinite_mass, pessimistic_estimate=True)

    def compose(losses: list[GridLoss]) -> DensePLDPmf:
        total = pmf(GridLoss(0, np.ones(1), 0.0), rounding_allowance)
        for loss, rare, count in zip(losses, dropped, steps, strict=True):
            total = total.compose(pmf(loss, rare).self_compose(count, truncation))
        return total

    return PrivacyLossDistribution(*map(compose, directions))


def step_tail(steps: int, delta: float) -> float:
    """The probability that each cut may take from one step."""
    return _CUT_SHARE_OF_DELTA * delta / steps


def step_mixture(mechanism: Mechanism, tail: float) -> tuple[Mixture, float]:
    # More noise is a post-processing of less, so accounting for MAX_NOISE bounds anything above it.
    noise = min(mechanism.noise_multiplier, MAX_NOISE)
    return binomial_mixture(mechanism.units_per_user, mechanism.rate, noise, tail)


def _discretize(
    runs: list[tuple[Mixture, int]], delta: float, tail: float, truncation: float
) -> tuple[float, list[list[GridLoss]]]:
    """One step of each run, for removal and for addition, on a grid whose composition fits in memory."""
    spacing = choose_spacing(runs, delta, tail)
    for _ in range(_GRID_ATTEMPTS):
        directions = [
            [direction(mixture, spacing, tail) for mixture, _ in runs] for direction in (removal_loss, addition_loss)
        ]
        points = max(
            sum(composed_points(loss.masses, steps, truncation) for loss, (_, steps) in zip(losses, runs, strict=True))
            for losses in directions
        )
        if points <= MAX_POINTS:
            return spacing, directions
        spacing *= 1.1 * points / MAX_POINTS
    raise AccountingError("steps is too large to account in memory at this rate and noise: take fewer steps.")


def _check_limits(mechanisms: Sequence[Mechanism]) -> None:
    if not mechanisms:
        raise AccountingError("mechanisms is empty: give at least one.")
    for mechanism in mechanisms:
        if mechanism.noise_multiplier < MIN_NOISE:
            raise AccountingError(
                f"noise_multiplier is {mechanism.noise_multiplier:g}, too little to account: "
                f"give at least {MIN_NOISE:g}."
            )
        if mechanism.steps > MAX_STEPS:
            raise AccountingError(f"steps is {mechanism.steps:,}: give at most {MAX_STEPS:,}.")
        if mechanism.units_per_user > MAX_UNITS:
            raise AccountingError(f"group_size is {mechanism.group_size:,}: give at most {MAX_UNITS:,} for ELS.")
