"""Composes single steps into the privacy loss distribution (PLD) of whole runs, and reads ε from it.

Guarantee: if the mechanisms were all fixed before any of them ran, running them all is (ε, δ)-differentially private
for adding or removing one user, with ε = `composed_epsilon(mechanisms, δ)`. That is an upper bound because every
approximation can only raise δ(ε):

1. `mixture` gives the worst case of one step, and `discretization` rounds it to a grid pessimistically.
2. The steps are composed by fast Fourier transform (FFT), as in dp-accounting. That is done once for each *direction*,
   removing the user and adding them, and the larger δ counts.
3. Whatever is cut off (rare counts of sampled units, far outputs, the tails of the composed PLD) counts as
   *infinite loss*: as if it gave the user away. Its whole probability is added to δ.
4. So is a bound on the FFT's rounding error, from `precision`.
5. The ε returned is a value at which δ(ε) was evaluated and found small enough.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np
from dp_accounting.pld.pld_pmf import DensePLDPmf
from dp_accounting.pld.privacy_loss_distribution import PrivacyLossDistribution
from scipy import fft, signal

from accounting.discretization import GridLoss, addition_loss, removal_loss
from accounting.grid import choose_spacing, composed_range, count_composed_points
from accounting.mechanism import Mechanism
from accounting.mixture import Mixture, binomial_mixture
from accounting.precision import MAX_POINTS, choose_precision
from accounting.search import find_threshold
from accounting.validation import AccountingError, check_delta

# The range of noise multipliers that is computed with. A smaller one is refused, and a larger one counts as MAX_NOISE.
MIN_NOISE = 1e-6
MAX_NOISE = 1e8
MAX_STEPS = 10**7
# The most units that one user may have in a step, which under ELS is the group size.
MAX_UNITS_PER_USER = 2**14
MAX_JOINT_RUNS = 1000

# The share of δ that each kind of cut may use.
_SHARE_OF_DELTA_PER_CUT = 1e-5
# Each run's noise reaches only as far as that run's own δ needs (see `reach`). So `joint_epsilon` sets aside this
# share of δ for each run after the first: ten times the probability that may lie beyond the reach.
_SHARE_OF_DELTA_PER_EXTRA_RUN = 1e-4
_GRID_ATTEMPTS = 4


def epsilon_of(mechanism: Mechanism, delta: float) -> float:
    """Returns an upper bound on one run's ε, for adding or removing all the data of one user."""
    return composed_epsilon([mechanism], delta)


def composed_epsilon(mechanisms: Sequence[Mechanism], delta: float) -> float:
    """Returns an upper bound on the ε of running all the mechanisms, which must be fixed before any of them runs."""
    check_delta(delta)
    return _cached_epsilon(tuple(mechanisms), float(delta))


def joint_epsilon(mechanisms: Sequence[Mechanism], delta: float) -> float:
    """Returns an upper bound on the ε of many separate runs together, such as those of a sweep.

    All must be fixed before any of them begins, and each must itself have been accounted at `delta` or below.
    """
    if len(mechanisms) > MAX_JOINT_RUNS:
        raise AccountingError(f"mechanisms holds {len(mechanisms):,} runs: give at most {MAX_JOINT_RUNS:,}.")
    return composed_epsilon(merged_segments(mechanisms), delta - delta_set_aside(len(mechanisms), delta))


def delta_set_aside(runs: int, delta: float) -> float:
    """Returns the part of `delta` that allows for the noise of so many separate runs having a largest value."""
    return delta * _SHARE_OF_DELTA_PER_EXTRA_RUN * (runs - 1)


def merged_segments(mechanisms: Sequence[Mechanism]) -> list[Mechanism]:
    """Returns runs that cost the same together, and compose faster: segments that differ only in length are joined."""
    total_steps: collections.Counter[Mechanism] = collections.Counter()
    for segment in _segments_of(mechanisms):
        total_steps[dataclasses.replace(segment, steps=1)] += segment.steps
    return [dataclasses.replace(one_step, steps=steps) for one_step, steps in total_steps.items()]


@functools.lru_cache(maxsize=1024)
def _cached_epsilon(mechanisms: tuple[Mechanism, ...], delta: float) -> float:
    removal, addition = composed_losses(mechanisms, delta)

    def delta_at(epsilon: float) -> float:
        return max(removal.delta_at(epsilon), addition.delta_at(epsilon))

    if delta_at(0.0) <= delta:
        return 0.0
    epsilon = find_threshold(delta_at, delta, start=4.0, low=1e-9, high=1e30, tolerance=1e-7)
    if epsilon is None:
        raise AccountingError(f"delta is {delta:g}, and no finite epsilon meets it: raise delta.")
    return epsilon


def composed_pld(mechanisms: Sequence[Mechanism], delta: float) -> PrivacyLossDistribution:
    """Returns `composed_losses` in dp-accounting's form."""
    removal, addition = (
        DensePLDPmf(loss.spacing, loss.first_point, loss.masses, loss.infinite_mass, pessimistic_estimate=True)
        for loss in composed_losses(mechanisms, delta)
    )
    return PrivacyLossDistribution(removal, addition)


def composed_losses(mechanisms: Sequence[Mechanism], delta: float) -> tuple[GridLoss, GridLoss]:
    """Returns the PLD of running all the mechanisms, for removing the user and for adding them.

    The larger of their δ(ε) is an upper bound at every ε, but a tight one only where it is near `delta` or above.
    """
    check_delta(delta)
    segments = _segments_of(mechanisms)
    _check_limits(segments)
    steps = [segment.steps for segment in segments]
    float_type, rounding_allowance = choose_precision(steps, delta)
    # The probability that may be cut from the tails of each segment's composed PLD.
    truncation = _SHARE_OF_DELTA_PER_CUT * delta / len(segments)
    tail = step_tail(sum(steps), delta)
    mixtures, dropped_masses = zip(*(step_mixture(segment, tail) for segment in segments), strict=True)
    runs = list(zip(mixtures, steps, strict=True))
    spacing, removal_losses, addition_losses = _discretize(runs, delta, tail, truncation)

    def compose(step_losses: list[GridLoss]) -> GridLoss:
        total = GridLoss(spacing, first_point=0, masses=np.ones(1), infinite_mass=rounding_allowance)
        for loss, dropped_mass, segment_steps in zip(step_losses, dropped_masses, steps, strict=True):
            one_step = loss._replace(
                masses=loss.masses.astype(float_type), infinite_mass=loss.infinite_mass + dropped_mass
            )
            total = _compose_two(total, _compose_copies(one_step, segment_steps, truncation))
        return total

    return compose(removal_losses), compose(addition_losses)


def step_tail(steps: int, delta: float) -> float:
    """Returns the probability that each kind of cut may take from one step of a run of `steps`."""
    return _SHARE_OF_DELTA_PER_CUT * delta / steps


def step_mixture(segment: Mechanism, tail: float) -> tuple[Mixture, float]:
    """Returns `binomial_mixture` for one step of a run that has one σ throughout."""
    # More noise is a post-processing of less, so the cost at MAX_NOISE bounds the cost of anything above it.
    noise_multiplier = min(segment.noise_multiplier, MAX_NOISE)
    return binomial_mixture(segment.units_per_user, segment.rate, noise_multiplier, tail)


def _segments_of(mechanisms: Sequence[Mechanism]) -> list[Mechanism]:
    """Returns the mechanisms cut into runs that each have one σ throughout."""
    segments = []
    for mechanism in mechanisms:
        segments.extend(mechanism.segments())
    return segments


def _discretize(
    runs: list[tuple[Mixture, int]], delta: float, tail: float, truncation: float
) -> tuple[float, list[GridLoss], list[GridLoss]]:
    """Returns a grid's spacing, and on that grid one step of each (mixture, steps) pair, for removal and for addition.

    The grid is made coarser until the composition of all the steps fits in memory.
    """

    def count_points(step_losses: list[GridLoss]) -> int:
        return sum(
            count_composed_points(loss.masses, steps, truncation)
            for loss, (_, steps) in zip(step_losses, runs, strict=True)
        )

    spacing = choose_spacing(runs, delta, tail)
    for _ in range(_GRID_ATTEMPTS):
        removal_losses = [removal_loss(mixture, spacing, tail) for mixture, _ in runs]
        addition_losses = [addition_loss(mixture, spacing, tail) for mixture, _ in runs]
        points = max(count_points(removal_losses), count_points(addition_losses))
        if points <= MAX_POINTS:
            return spacing, removal_losses, addition_losses
        spacing *= 1.1 * points / MAX_POINTS
    raise AccountingError("steps is too large to account in memory at this rate and noise: take fewer steps.")


def _compose_copies(step: GridLoss, steps: int, truncation: float) -> GridLoss:
    """Returns the PLD of `steps` copies of a step. Its tails are cut, and `truncation` counts as infinite loss."""
    lowest, highest = composed_range(step.masses, steps, truncation)
    points = highest - lowest + 1
    # The transform is circular, so the tails wrap around into the points that are kept. That only adds mass.
    size = fft.next_fast_len(max(points, len(step.masses)))
    spectrum = fft.rfft(step.masses, size)
    # Most powers are far below the rounding error that `precision` allows each coefficient, and are left at 0.
    matters = np.abs(spectrum) > (np.finfo(step.masses.dtype).eps ** 2) ** (1 / steps)
    powers = np.zeros_like(spectrum)
    powers[matters] = spectrum[matters] ** steps
    masses = np.roll(fft.irfft(powers, size), -lowest)[:points]
    infinite_mass = truncation - math.expm1(steps * math.log1p(-step.infinite_mass))
    return GridLoss(step.spacing, steps * step.first_point + lowest, masses, infinite_mass)


def _compose_two(first: GridLoss, second: GridLoss) -> GridLoss:
    """Returns the PLD of the sum of two independent losses on the same grid."""
    masses = signal.fftconvolve(first.masses, second.masses)
    infinite_mass = first.infinite_mass + second.infinite_mass - first.infinite_mass * second.infinite_mass
    return GridLoss(first.spacing, first.first_point + second.first_point, masses, infinite_mass)


def _check_limits(segments: Sequence[Mechanism]) -> None:
    """Raises unless there is something to account, and all of it is within the limits above."""
    if not segments:
        raise AccountingError("mechanisms is empty: give at least one.")
    for segment in segments:
        if segment.noise_multiplier < MIN_NOISE:
            raise AccountingError(
                f"noise_multiplier is {segment.noise_multiplier:g}, too little to account: give at least {MIN_NOISE:g}."
            )
        if segment.steps > MAX_STEPS:
            raise AccountingError(f"steps is {segment.steps:,}: give at most {MAX_STEPS:,}.")
        if segment.units_per_user > MAX_UNITS_PER_USER:
            raise AccountingError(f"group_size is {segment.group_size:,}: give at most {MAX_UNITS_PER_USER:,} for ELS.")
