"""The statistics that turn an attack's scores and guesses into what they prove."""

import math
from typing import NamedTuple

import numpy as np
from scipy import optimize, special, stats

CONFIDENCE = 0.95

_MAX_EPSILON = 50.0


class Roc(NamedTuple):
    """A ROC curve, with one point for each threshold from the strictest."""

    false_positive_rates: np.ndarray
    true_positive_rates: np.ndarray

    @property
    def area(self) -> float:
        """The AUROC: 0.5 for an attack that only guesses, and 1 for one that is always right."""
        return float(np.trapezoid(self.true_positive_rates, self.false_positive_rates))

    def true_positive_rate(self, max_false_positive_rate: float) -> float:
        """Returns the largest share of the members that is found while accusing at most this share of outsiders."""
        return float(self.true_positive_rates[self.false_positive_rates <= max_false_positive_rate].max())


def roc(members: np.ndarray, outsiders: np.ndarray) -> Roc:
    """Returns the curve of the attack that takes a high score for a member."""
    thresholds = np.r_[np.inf, np.unique(np.r_[members, outsiders])[::-1]]

    def share_reaching(scores: np.ndarray) -> np.ndarray:
        return np.divide(len(scores) - np.searchsorted(np.sort(scores), thresholds), len(scores))

    return Roc(share_reaching(outsiders), share_reaching(members))


def area_interval(area: float, members: int, outsiders: int) -> tuple[float, float]:
    """Returns the confidence interval of an AUROC: the true areas that the observed one does not reject.

    Unlike a bootstrap's interval, it keeps a width when the observed area is 1.
    """
    z = stats.norm.ppf((1 + CONFIDENCE) / 2)
    others_in_a_group = (members + outsiders) / 2 - 1

    def excess(true_area: float) -> float:
        # Hanley and McNeil's variance, with both groups at their mean size.
        pair_terms = (1 - true_area) / (2 - true_area) + true_area / (1 + true_area)
        variance = true_area * (1 - true_area) * (1 + others_in_a_group * pair_terms)
        return abs(area - true_area) - z * math.sqrt(variance / (members * outsiders))

    def limit_toward(end: float) -> float:
        if excess(end) <= 1e-12:
            return end
        return float(optimize.brentq(excess, end, min(max(area, 1e-12), 1 - 1e-12)))

    return limit_toward(0.0), limit_toward(1.0)


def one_run_p_value(canaries: int, guesses: int, right: int, epsilon: float, delta: float) -> float:
    """Returns a bound on the chance of so many right guesses under (ε, δ) (Steinke et al. 2023, arXiv 2305.08846)."""
    right_guesses = stats.binom(guesses, special.expit(epsilon))
    shortfalls = np.arange(1, right + 1)
    chances_within_shortfall = np.cumsum(right_guesses.pmf(right - shortfalls))
    delta_term = 2 * canaries * delta * np.max(chances_within_shortfall / shortfalls, initial=0)
    return min(1.0, float(right_guesses.sf(right - 1) + delta_term))


def one_run_bound(canaries: int, guesses: int, right: int, delta: float) -> float:
    """Returns the largest ε that the guesses reject, or 0 if they reject none."""

    def margin(epsilon: float) -> float:
        return one_run_p_value(canaries, guesses, right, epsilon, delta) - (1 - CONFIDENCE)

    return float(optimize.brentq(margin, 0, _MAX_EPSILON)) if margin(0) < 0 else 0.0
