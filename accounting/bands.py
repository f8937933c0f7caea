"""Banded noise, in which later steps cancel part of the earlier steps' noise.

It follows Choquette-Choo et al. 2023 (arXiv 2306.08153) and McKenna 2024 (arXiv 2405.15913). With b *bands*:

1. Each user is put in one of b *turns*, independently of all other users. Step t samples only the users of turn
   t mod b, at b times the average rate. So a user's steps lie at least b apart.
2. With coefficients c₀ … c_{b−1} and fresh Gaussians zₜ, step t adds the noise nₜ = (zₜ − Σ_{j≥1} c_j · n_{t−j}) / c₀.

Why that is private: filtering the noised sums with c gives Σ_j c_j · (the sum at step t − j) + zₜ, and can be undone,
so the two reveal the same. There, a user who is sampled at step t moves only outputs t to t + b − 1, by at most ‖c‖
together, and no output serves two of their steps. With ‖c‖ = 1, the run costs each user what ⌈T / b⌉ plain steps at
b times the rate do. Any c of that length and norm is as private. The choice decides only how well the model learns.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np
import scipy  # It imports its parts when they are first used.

from accounting.validation import AccountingError, check_count

MAX_BANDS = 256
# The best coefficients hardly change beyond this many steps.
_MAX_STEPS_OPTIMIZED = 100_000
# How far a product or a norm may lie above 1 through rounding alone. The noise allows for more than this.
ROUNDING = 1e-12


def check_bands(bands: int, rate: float, steps: int) -> None:
    """Raises unless a run with this average sampling rate and these steps can have this many bands."""
    check_count("bands", bands)
    if bands > MAX_BANDS:
        raise AccountingError(f"bands is {bands:,}: give at most {MAX_BANDS}.")
    if bands > steps:
        raise AccountingError(f"bands is {bands}, which is more than the {steps} steps: give at most {steps}.")
    if bands * rate > 1 + ROUNDING:
        raise AccountingError(
            f"bands is {bands}, and each step would have to sample {bands * rate:.0%} of the users whose turn it is: "
            f"give at most {math.floor((1 + ROUNDING) / rate)}, or lower the rate."
        )


def check_coefficients(coefficients: Sequence[float]) -> None:
    """Raises unless the coefficients have what the guarantee needs: a norm of 1, and a first one to divide by."""
    norm = math.hypot(*coefficients)
    if not (abs(norm - 1) <= ROUNDING and coefficients[0] > 0):
        raise AccountingError(
            f"band_coefficients has the norm {norm:.12g}, and starts with {coefficients[0]:g}: "
            "give a norm of 1, and a first value above 0."
        )


@functools.lru_cache(maxsize=256)
def best_coefficients(bands: int, steps: int) -> tuple[float, ...]:
    """Returns the coefficients that leave the least noise in the running totals of the updates, over all the steps."""
    # 1, 1/2, 3/8, 5/16, ...: the best coefficients of all for a long run without bands.
    start = np.cumprod([1.0, *((2 * j - 1) / (2 * j) for j in range(1, bands))])
    steps = min(steps, _MAX_STEPS_OPTIMIZED)
    options = {"ftol": 1e-15, "gtol": 1e-10, "maxiter": 1000}
    best = scipy.optimize.minimize(_log_error, start, args=(steps,), jac=True, method="L-BFGS-B", options=options).x
    return tuple((best / np.linalg.norm(best)).tolist())


def noise_in_totals(coefficients: Sequence[float], steps: int) -> float:
    """Returns the mean variance that the noise leaves in the running total of the sums, for σ = 1."""
    return math.exp(_log_error(np.array(coefficients), min(steps, _MAX_STEPS_OPTIMIZED))[0])


def _log_error(coefficients: np.ndarray, steps: int) -> tuple[float, np.ndarray]:
    """Returns the log of `noise_in_totals` for the coefficients scaled to a norm of 1, and its gradient."""
    # response[i] is what one step's Gaussian leaves in the running total i steps later.
    response = scipy.signal.lfilter([1.0], coefficients, np.ones(steps))
    weighted = (steps - np.arange(steps)) / steps * response
    with np.errstate(over="ignore", invalid="ignore"):
        error = weighted @ response
    if not np.isfinite(error):  # Under these coefficients the noise grows without bound. This turns the search back.
        return 1e3, np.zeros_like(coefficients)
    adjoint = scipy.signal.lfilter([1.0], coefficients, weighted[::-1])[::-1]
    error_gradient = np.array([-2 * adjoint[lag:] @ response[: steps - lag] for lag in range(len(coefficients))])
    squared_norm = coefficients @ coefficients
    return math.log(squared_norm * error), 2 * coefficients / squared_norm + error_gradient / error
