"""The best score for a gradient canary: the likelihood ratio of its weight's noised sums, with it and without it.

In the names of arrays, T is the axis of the steps and C that of the canaries. A unit moves a sum by 1.
"""

import numpy as np
from scipy import signal, stats

from accounting import Mechanism

# A trainer that adds no noise at all is scored as if it added this share of it.
_LEAST_NOISE_SHARE = 1e-3


def log_likelihood_ratios(sums_TxC: np.ndarray, mechanism: Mechanism, noise_share: float = 1.0) -> np.ndarray:
    """Returns each canary's log-odds of included against left out, if the noise is `noise_share` of the mechanism's.

    At each of its steps, an included canary has a binomial number of units drawn, so its sum is a mixture of Gaussians.
    The odds rise with the sums, so a canary that a broken trainer lets through more strongly scores higher.
    """
    units_drawn = np.arange(mechanism.units_per_user + 1)[:, None]
    log_chances = stats.binom.logpmf(units_drawn, mechanism.units_per_user, mechanism.rate_in_turn)
    coefficients, independent_TxC = _coefficients(mechanism), _with_independent_noise(sums_TxC, mechanism)
    deviations_T = max(noise_share, _LEAST_NOISE_SHARE) * _deviations(mechanism)
    by_turn = np.zeros((mechanism.bands, sums_TxC.shape[1]))
    for step, deviation in enumerate(deviations_T):
        # How one unit at this step shows in it and the next ones. No other step of the same turn reaches those.
        spread = coefficients[: mechanism.steps - step]
        matched_C = spread @ independent_TxC[step : step + len(spread)]
        exponents = (units_drawn * matched_C - spread @ spread * units_drawn**2 / 2) / deviation**2
        by_turn[step % mechanism.bands] += np.logaddexp.reduce(log_chances + exponents)
    # The attacker does not know a canary's turn, so the odds are averaged over the turns.
    return np.logaddexp.reduce(by_turn) - np.log(mechanism.bands)


def measured_noise_share(noise_TxC: np.ndarray, mechanism: Mechanism) -> float:
    """Returns the size of the noise in sums that nothing else moved, as a share of what the mechanism claims."""
    standardized_TxC = _with_independent_noise(noise_TxC, mechanism) / _deviations(mechanism)[:, None]
    return float(np.sqrt(np.mean(standardized_TxC**2)))


def simulated_sums(
    mechanism: Mechanism, included: np.ndarray, noise_share: float, rng: np.random.Generator
) -> np.ndarray:
    """Returns the canaries' sums from a trainer that follows the mechanism, but adds `noise_share` of its noise."""
    shape = mechanism.steps, len(included)
    turns_C = rng.integers(mechanism.bands, size=len(included))
    has_turn_TxC = np.arange(mechanism.steps)[:, None] % mechanism.bands == turns_C
    units_TxC = rng.binomial(mechanism.units_per_user, mechanism.rate_in_turn, shape) * has_turn_TxC * included
    fresh_TxC = noise_share * _deviations(mechanism)[:, None] * rng.standard_normal(shape)
    return units_TxC + signal.lfilter([1.0], _coefficients(mechanism), fresh_TxC, axis=0)


def _with_independent_noise(sums_TxC: np.ndarray, mechanism: Mechanism) -> np.ndarray:
    """Undoes banded noise's correlation, which spreads a unit over the next steps. Plain noise stays as it is."""
    return signal.lfilter(_coefficients(mechanism), [1.0], sums_TxC, axis=0)


def _coefficients(mechanism: Mechanism) -> np.ndarray:
    return np.array(mechanism.band_coefficients or (1.0,))


def _deviations(mechanism: Mechanism) -> np.ndarray:
    """Returns the standard deviation of each step's new noise, with its schedule and adaptive clipping's share."""
    return np.array([mechanism.sum_noise(step) for step in range(mechanism.steps)])
