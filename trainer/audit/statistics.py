"""What an attack's scores and guesses prove."""

import math
from typing import NamedTuple

import numpy as np
from scipy import optimize, special, stats

CONFIDENCE = 0.95

_LARGEST_EPSILON = 50.0


class Roc(NamedTuple):
    """One point for each threshold, from the strictest."""

    false_positive_rates: np.ndarray
    true_positive_rates: np.ndarray

    @property
    def area(self) -> float:
        return float(np.trapezoid(self.true_positive_rates, self.false_positive_rates))

    def true_positive_rate(self, most_false_positives: float) -> float:
        return float(self.true_positive_rates[self.false_positive_rates <= most_false_positives].max())


def roc(members: np.ndarray, outsiders: np.ndarray) -> Roc:
    """For the attack that takes a higher score for a member."""
    thresholds = np.r_[np.inf, np.unique(np.r_[members, outsiders])[::-1]]

    def share_reaching(scores: np.ndarray) -> np.ndarray:
        return np.divide(len(scores) - np.searchsorted(np.sort(scores), thresholds), len(scores))

    return Roc(share_reaching(outsiders), share_reaching(members))


def area_interval(area: float, members: int, outsiders: int) -> tuple[float, float]:
    """The true areas that the observed one does not reject. Unlike a bootstrap's, it keeps a width at an area of 1."""
    z, others = stats.norm.ppf((1 + CONFIDENCE) / 2), (members + outsiders) / 2 - 1

    def excess(true: float) -> float:
        # Hanley and McNeil's variance, with both groups at their mean size.
        variance = true * (1 - true) * (1 + others * ((1 - true) / (2 - true) + true / (1 + true)))
        return abs(area - true) - z * math.sqrt(variance / (members * outsiders))

    inside = min(max(area, 1e-12), 1 - 1e-12)
    low, high = (end if excess(end) <= 1e-12 else optimize.brentq(excess, end, inside) for end in (0.0, 1.0))
    return float(low), float(high)


def one_run_p_value(canaries: int, guesses: int, right: int, epsilon: float, delta: float) -> float:
    """The chance of so many right guesses under (ε, δ)-DP, at most (Steinke et al. 2023, arXiv 2305.08846)."""
    luck = stats.binom(guesses, special.expit(epsilon))
    shortfalls = np.arange(1, right + 1)
    nearly = np.cumsum(luck.pmf(right - shortfalls))
    return min(1.0, float(luck.sf(right - 1) + 2 * canaries * delta * np.max(nearly / shortfalls, initial=0)))


def one_run_bound(canaries: int, guesses: int, right: int, delta: float) -> float:
    """The largest ε that the guesses reject, or 0."""

    def margin(epsilon: float) -> float:
        return one_run_p_value(canaries, guesses, right, epsilon, delta) - (1 - CONFIDENCE)

    return float(optimize.brentq(margin, 0, _LARGEST_EPSILON)) if margin(0) < 0 else 0.0


def enough_guesses(canaries: int, epsilon: float, delta: float) -> int:
    """Few sure guesses give the best bound, but too few cannot refute ε even if all are right."""
    options = [canaries * tenths // 10 for tenths in range(1, 6)]
    return next((some for some in options if one_run_bound(canaries, some, some, delta) > epsilon), options[0])
