"""The most that any attacker can find out about a user, in plain rates, from a run's whole privacy curve.

An attacker tests whether a user's data was used. Suppose that the test wrongly accuses a share α of those who are
absent. Then for every ε it detects at most exp(ε) · α + δ(ε) of those who are present (Dong et al. 2019, arXiv
1905.02383). The *risk* is the least of these bounds.

Guarantee: each point (ε, δ) of a `PrivacyCurve` is a true guarantee, so the risk is an upper bound whichever points
the curve has.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from accounting.composition import composed_losses, delta_set_aside, merged_segments
from accounting.mechanism import Mechanism

# The shares of false accusations at which a risk is stated. As text, they are its keys in JSON.
FALSE_ACCUSATION_RATES = (0.001, 0.01, 0.1)
GRID_SPACING = 0.02
# Past the end of this grid, exp(ε) · α is above 1 for every α from one in a million.
_GRID = np.arange(801).astype(float) * GRID_SPACING


@dataclass(frozen=True, eq=False)
class PrivacyCurve:
    """Pairs of ε and δ, all of which hold for the same release, for adding and for removing a user."""

    epsilons: np.ndarray
    deltas: np.ndarray

    def detection(self, false_accusations: float) -> float:
        """Returns the largest share of present users that a test with this share of false accusations can detect."""
        # An ε above 700 would overflow, and bounds nothing.
        bounds = np.exp(np.minimum(self.epsilons, 700)) * false_accusations + self.deltas
        return min(1.0, float(bounds.min()))

    def risk(self) -> dict[str, float]:
        """Returns the detection at each of FALSE_ACCUSATION_RATES, keyed by that rate as text."""
        return {str(rate): self.detection(rate) for rate in FALSE_ACCUSATION_RATES}

    def shifted(self, epsilon: float, delta: float = 0.0) -> Self:
        """Returns the curve after one more use of the data, of which only this ε and δ are known."""
        return type(self)(self.epsilons + epsilon, self.deltas + delta)

    def with_point(self, epsilon: float, delta: float) -> Self:
        """Returns the curve with one more pair that is known to hold."""
        return type(self)(np.append(self.epsilons, epsilon), np.append(self.deltas, delta))


def curve_of_point(epsilon: float, delta: float) -> PrivacyCurve:
    """Returns the curve of a release of which only one ε and δ are known."""
    return PrivacyCurve(np.array([epsilon]), np.array([delta]))


def curve_of(mechanisms: Sequence[Mechanism], delta: float) -> PrivacyCurve:
    """Returns the curve of runs that were all fixed before any began, and each accounted at `delta` or below."""
    return PrivacyCurve(_GRID, _deltas_on_grid(tuple(mechanisms), float(delta)))


def larger_of_curves(curves: Sequence[PrivacyCurve]) -> PrivacyCurve:
    """Returns the curve of uses of the data that fall on different users, so that nobody pays for two of them."""
    return PrivacyCurve(_GRID, np.max([_on_grid(curve) for curve in curves], axis=0))


def sum_of_curves(curves: Sequence[PrivacyCurve]) -> PrivacyCurve:
    """Returns the curve of uses of the data of which each may have been chosen after seeing the others' results.

    Their ε and δ add. So each total ε is divided among them in the way that gives the least total δ.
    """
    total = np.zeros(len(_GRID))
    for deltas in map(_on_grid, curves):
        total = np.array([(total[: point + 1] + deltas[point::-1]).min() for point in range(len(_GRID))])
    return PrivacyCurve(_GRID, total)


@functools.lru_cache(maxsize=256)
def _deltas_on_grid(mechanisms: tuple[Mechanism, ...], delta: float) -> np.ndarray:
    removal, addition = composed_losses(merged_segments(mechanisms), delta)
    deltas = np.maximum(removal.deltas_at(_GRID), addition.deltas_at(_GRID)) + delta_set_aside(len(mechanisms), delta)
    deltas.flags.writeable = False
    return deltas


def _on_grid(curve: PrivacyCurve) -> np.ndarray:
    """Returns the δ of a curve at each ε of the grid: the least δ that it has at that ε or below, or else 1."""
    applies = curve.epsilons[None, :] <= _GRID[:, None]
    return np.where(applies, curve.deltas[None, :], 1.0).min(axis=1)
