"""Bounds the rounding error of composing by FFT, and chooses a float type that keeps it far below δ.

Rounding could make the computed δ(ε) too small, so an *allowance* for it is added to δ. The allowance is a worst case.
With u half the machine epsilon, T steps and N = 2²⁰ grid points:

- Each Fourier coefficient of one step is off by at most about 5u · log₂N. Raising it to the power T multiplies that by
  T, and adds about 10uT. A power below 4u² is taken as 0, which is well within that.
- δ(ε) is a sum of masses, with weights that rise from 0 to 1. The k-th Fourier coefficient of such weights is at most
  1 / 2k, so the errors enter δ with a total weight of at most 2 + ln(N / 2). Together that is under 2,000uT.
- The inverse transform adds at most 5u · log₂N · √N, which is less than 100 more steps would.
"""

from collections.abc import Sequence

import numpy as np

from accounting.validation import AccountingError

# N above: the most grid points that a composed distribution may have.
MAX_POINTS = 2**20

# The share of δ that the allowance may take in float64, which is fast, and in extended precision.
_FLOAT64_SHARE_OF_DELTA = 0.005
_MAX_SHARE_OF_DELTA = 0.05


def rounding_allowance(steps: Sequence[int], float_type: type[np.floating]) -> float:
    """Returns a bound on the rounding error in δ(ε), from composing runs of these lengths in `float_type`."""
    # Each run's inverse transform counts as 100 more steps, and so does each convolution that joins two runs.
    extra_steps = 100 * (2 * len(steps) - 1)
    return 1000 * float(np.finfo(float_type).eps) * (sum(steps) + extra_steps)


def min_accountable_delta(steps: int) -> float:
    """Returns a δ just above the smallest that `choose_precision` accepts for one run of `steps`."""
    return 1.001 * rounding_allowance([steps], np.longdouble) / _MAX_SHARE_OF_DELTA


def max_accountable_steps(delta: float) -> int:
    """Returns a number of steps just below the largest that `choose_precision` accepts at `delta`, and at least 1."""
    delta_per_step = min_accountable_delta(2) - min_accountable_delta(1)
    # The inverse transform takes the allowance of 100 steps.
    return max(1, int(delta / delta_per_step) - 100)


def choose_precision(steps: Sequence[int], delta: float) -> tuple[type[np.floating], float]:
    """Returns the float type in which to compose runs of these lengths, and the allowance to add to δ for it."""
    float64_allowance = rounding_allowance(steps, np.float64)
    if float64_allowance <= _FLOAT64_SHARE_OF_DELTA * delta:
        return np.float64, float64_allowance
    extended_allowance = rounding_allowance(steps, np.longdouble)
    if extended_allowance <= _MAX_SHARE_OF_DELTA * delta:
        # At least what float64 may take, so that ε does not drop at the number of steps where the type changes.
        return np.longdouble, max(extended_allowance, _FLOAT64_SHARE_OF_DELTA * delta)
    raise AccountingError(
        f"delta is {delta:g}, too small to keep rounding error well below it over {sum(steps):,} steps: "
        f"raise delta above {1.05 * extended_allowance / _MAX_SHARE_OF_DELTA:.1e} or take fewer steps."
    )
