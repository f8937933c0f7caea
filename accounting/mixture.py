"""The worst case of what one step reveals about one user: a mixture of Gaussians against a single Gaussian.

Every sampled unit moves the noised sum by at most 1, and in the worst case all of a user's units point the same way.
Leave out the other users' part of the sum, and look along that direction. If k of the user's units are sampled, the
output is N(k, σ²) with the user and N(0, σ²) without, where k ~ Binomial(units per user, rate) (Charles et al. 2024,
arXiv 2407.07737). Outputs z are divided by σ here, so every Gaussian has variance 1.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import special, stats

from accounting.validation import AccountingError

Floats = NDArray[np.float64]

_MAX_NEWTON_ITERATIONS = 100


@dataclass(frozen=True)
class Mixture:
    """The distribution Σ weights[k] · N(means[k], 1) of a step's output. The means ascend, and are at least 0."""

    means: Floats
    weights: Floats

    def loss(self, z: Floats) -> Floats:
        """Returns the privacy loss of each output: the log of this density over that of N(0, 1). It rises with z."""
        means = self.means[:, None]
        return _log_sum_exp(np.log(self.weights)[:, None] + means * (z - means / 2))

    def invert_loss(self, losses: Floats) -> Floats:
        """Returns the output z that has each of the losses. It finds them all at once, by Newton's method."""
        # A component with mean 0 only adds a constant to the ratio of densities, so it is taken out of both sides.
        # The slope is then bounded away from 0.
        is_shifted = self.means > 0
        means = self.means[is_shifted, None]
        log_weights = np.log(self.weights[is_shifted, None])
        if not is_shifted.all():
            shifted_share = -np.expm1(np.minimum(np.log(self.weights[0]) - losses, 0))
            losses = losses + np.log(np.maximum(shifted_share, np.finfo(float).tiny))
        # Start at the first z where one component alone gives the loss, which is at the root or to its right.
        # The function is convex, so from there Newton's method falls straight to the root.
        z = np.min((losses - log_weights) / means + means / 2, axis=0)
        for _ in range(_MAX_NEWTON_ITERATIONS):
            log_terms = log_weights + means * (z - means / 2)
            peak = log_terms.max(axis=0)
            terms = np.exp(log_terms - peak)
            total = terms.sum(axis=0)
            losses_at_z = peak + np.log(total)
            slope = np.sum(terms * means, axis=0) / total
            correction = (losses_at_z - losses) / slope
            z = z - correction
            # Convergence is quadratic, so after a correction this small only rounding error is left.
            if np.all(np.abs(correction) <= 1e-10 * (np.abs(z) + 1 / slope)):
                return z
        raise AccountingError("The privacy loss could not be inverted: change noise_multiplier slightly.")

    def log_masses(self, edges: Floats) -> Floats:
        """Returns the log probability of each interval between ascending edges. It is accurate far into both tails."""
        offsets = edges - self.means[:, None]
        left, right = offsets[:, :-1], offsets[:, 1:]
        # Mirror each interval onto the negative side, where the normal CDF keeps its digits.
        log_cdf = special.log_ndtr(-np.abs(offsets))
        log_upper_cdf = np.maximum(log_cdf[:, :-1], log_cdf[:, 1:])
        log_lower_cdf = np.minimum(log_cdf[:, :-1], log_cdf[:, 1:])
        # An interval that holds a component's mean keeps one edge on the positive side.
        holds_mean = (left < 0) & (right > 0)
        log_upper_cdf[holds_mean] = special.log_ndtr(np.minimum(right[holds_mean], -left[holds_mean]))
        with np.errstate(divide="ignore"):
            # The interval's probability is upper − lower = upper · (1 − lower / upper).
            log_share = np.log(-np.expm1(np.minimum(log_lower_cdf - log_upper_cdf, 0)))
            return _log_sum_exp(np.log(self.weights)[:, None] + log_upper_cdf + log_share)

    def window(self, tail: float) -> Floats:
        """Returns two outputs, with a probability of at most `tail` below the first and as much above the second."""
        # Each component may have an equal part of `tail` on either side.
        half_widths = -special.ndtri(np.minimum(tail / (len(self.means) * self.weights), 0.5))
        return np.array([np.min(self.means - half_widths), np.max(self.means + half_widths)])

    def mass_outside(self, window: Floats) -> float:
        """Returns the probability of an output below or above the window."""
        tails = special.ndtr(window[0] - self.means) + special.ndtr(self.means - window[1])
        return float(np.sum(self.weights * tails))


# A step's output when the user is not in the dataset.
WITHOUT_USER = Mixture(means=np.zeros(1), weights=np.ones(1))


def binomial_mixture(units_per_user: int, rate: float, noise_multiplier: float, tail: float) -> tuple[Mixture, float]:
    """Returns the distribution of a step's output with the user, and the probability that was dropped from it.

    The rarest counts k are dropped, and the weights of the others are scaled to add up to 1. The dropped probability
    is at most `tail`, and the caller must count it as infinite loss. That gives an upper bound both for adding and for
    removing the user, because δ(ε) is jointly convex in the two distributions.
    """
    counts = np.arange(units_per_user + 1)
    weights = stats.binom.pmf(counts, units_per_user, rate)
    is_kept = weights > tail / len(counts)
    mixture = Mixture(means=counts[is_kept] / noise_multiplier, weights=weights[is_kept] / weights[is_kept].sum())
    return mixture, float(weights[~is_kept].sum())


def _log_sum_exp(terms: Floats) -> Floats:
    """Returns log Σ exp of each column. SciPy's is several times slower, and this is the inner loop."""
    peak = np.maximum(terms.max(axis=0), np.finfo(float).min)
    return peak + np.log(np.exp(terms - peak).sum(axis=0))
