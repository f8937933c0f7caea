"""Chooses the spacing of the grid that privacy losses are rounded to.

The spacing decides how tight ε is, and the time and memory that it takes. ε is an upper bound at any spacing.
"""

import math
from collections.abc import Container, Iterator, Sequence

import numpy as np

from accounting.mixture import WITHOUT_USER, Floats, Mixture

_MIN_SPACING = 1e-9
_MAX_STEP_POINTS = 2**18
# The limit on one step's grid points times its mixture's components.
_MAX_MATRIX_ENTRIES = 2**22
# Chernoff's bound is tried at the orders ±1, ..., ±_MAX_ORDER, each divided by one step's grid points.
_MAX_ORDER = 20
# The orders by which the size of a composition is judged beforehand.
_FEW_ORDERS = (1, 4, 20)


def choose_spacing(runs: Sequence[tuple[Mixture, int]], delta: float, tail: float) -> float:
    """Returns a spacing that adds about 0.1% to ε or less, for (mixture, steps) pairs that are composed together.

    It is coarser than that if one step would not fit in memory.
    """
    total_steps = sum(steps for _, steps in runs)
    # ε is set either by many small losses that add up, or by one rare large loss.
    many_small_losses = 5 * math.sqrt(sum(steps * _loss_variance(mixture, tail) for mixture, steps in runs))
    one_large_loss = max(mixture.loss(mixture.window(delta / steps))[1] for mixture, steps in runs)
    rough_epsilon = max(many_small_losses, one_large_loss)
    # Rounding adds noise of at most spacing · √steps / 2 to the total loss. With 100 · √steps points up to ε, that is
    # negligible. Shorter runs are cheap to compose, and get more points.
    points = max(100 * total_steps**0.5, 3000 * total_steps**0.25)
    memory_limits = [_min_spacing_in_memory(mixture, tail) for mixture, _ in runs]
    return float(max(rough_epsilon / points, _MIN_SPACING, *memory_limits))


def count_composed_points(masses: Floats, steps: int, truncation: float) -> int:
    """Returns at least the number of grid points that it takes to compose `steps` copies."""
    lowest, highest = composed_range(masses, steps, truncation, _FEW_ORDERS)
    return max(highest - lowest + 1, len(masses))


def composed_range(
    masses: Floats, steps: int, truncation: float, orders: Container[int] = range(1, _MAX_ORDER + 1)
) -> tuple[int, int]:
    """Returns two indices. The sum of `steps` indices drawn from `masses` lies outside them at most `truncation` often.

    By Chernoff's bound, P[sum ≥ x] ≤ E[exp(t · index)]^steps · exp(−t · x) for every order t > 0, and likewise for
    P[sum ≤ x] with t < 0. Each side gets half of `truncation`, and the best of its orders.
    """

    def bounds(sign: int) -> Iterator[float]:
        factors = np.exp(sign * np.arange(len(masses)) / len(masses))
        terms = masses.copy()
        for order in range(1, _MAX_ORDER + 1):
            terms *= factors
            if order in orders:
                yield (steps * math.log(terms.sum()) + math.log(2 / truncation)) * len(masses) / (sign * order)

    return max(0, math.floor(max(bounds(-1)))), min(steps * (len(masses) - 1), math.ceil(min(bounds(1))))


def _loss_variance(mixture: Mixture, tail: float) -> float:
    """Returns an estimate of the variance of one step's loss, for outputs drawn with the user."""
    low, high = mixture.window(tail)
    edges = np.linspace(low, high, 500)
    masses = np.exp(mixture.log_masses(edges))
    losses = mixture.loss((edges[:-1] + edges[1:]) / 2)
    mean_loss = np.average(losses, weights=masses)
    return float(np.average((losses - mean_loss) ** 2, weights=masses))


def _min_spacing_in_memory(mixture: Mixture, tail: float) -> float:
    """Returns the finest spacing at which one step's grid stays within the limits above, in both directions."""
    windows = mixture.window(tail), WITHOUT_USER.window(tail)
    loss_range = max(np.ptp(mixture.loss(window)) for window in windows)
    max_points = min(_MAX_STEP_POINTS, _MAX_MATRIX_ENTRIES // len(mixture.means))
    return float(loss_range / max_points)
