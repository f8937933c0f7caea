"""Puts one step's privacy loss distribution (PLD) on a grid, rounded so that δ(ε) can only rise.

The step's outputs are cut into *cells*, with an edge wherever the loss crosses a grid point. Each cell is replaced by
two outputs. Their losses are the grid points on either side, and their masses (probabilities) add up to the cell's,
both with the user and without. Every loss in the cell lies between those two, so the true step is a post-processing
of this one: it is at least as private, at every ε and under any composition. This is the pessimistic connect-the-dots
of Doroshenko et al. 2022 (arXiv 2207.04380), computed from masses because second differences of δ lose digits.

Only a *window* of outputs is put on the grid, and the rest count as infinite loss. The argument holds for any spacing
and any window, which decide only how tight the bound is.
"""

import bisect
import math
from typing import NamedTuple

import numpy as np

from accounting.mixture import WITHOUT_USER, Floats, Mixture

# Each cell's loss is raised by this much, both absolute and relative, to outweigh rounding error in its masses.
_LOSS_SLACK = 1e-12


class GridLoss(NamedTuple):
    """One direction's PLD on a grid: `masses[i]` is the probability of the loss (`first_point` + i) · spacing."""

    spacing: float
    first_point: int
    masses: Floats
    infinite_mass: float

    def delta_at(self, epsilon: float) -> float:
        """Returns δ(ε): the infinite mass, and (1 − exp(ε − loss)) of the mass at each loss above ε."""
        losses, masses = self._above(epsilon)
        return self.infinite_mass - np.sum(np.expm1(epsilon - losses) * masses)

    def deltas_at(self, epsilons: Floats) -> Floats:
        """Returns δ(ε) for many ε at once. Each must lie between 0 and 700, so that exp(ε) is finite."""
        losses, masses = self._above(epsilons.min())
        # Entry i is the mass of the i largest losses: under the distribution that is drawn from, and under the other.
        drawn = np.cumsum(np.append(self.infinite_mass, masses[::-1]))
        other = np.cumsum(np.append(0.0, (masses * np.exp(-losses))[::-1]))
        count_above = len(losses) - np.searchsorted(losses, epsilons, side="right")
        return (drawn[count_above] - np.exp(epsilons) * other[count_above]).astype(float)

    def _above(self, epsilon: float) -> tuple[Floats, Floats]:
        """Returns the finite losses above `epsilon`, and their masses."""
        points = range(self.first_point, self.first_point + len(self.masses))
        start = bisect.bisect_right(points, epsilon, key=lambda point: point * self.spacing)
        return np.arange(points.start + start, points.stop).astype(float) * self.spacing, self.masses[start:]


def removal_loss(with_user: Mixture, spacing: float, tail: float) -> GridLoss:
    """Returns the PLD for removing the user: log(density with / density without), of outputs drawn with the user.

    The outputs beyond the window, of probability at most `tail` on each side, count as infinite loss.
    """
    window = with_user.window(tail)
    points, edges = _cut_into_cells(with_user, window, spacing)
    masses = _split_cell_masses(points, spacing, with_user.log_masses(edges), WITHOUT_USER.log_masses(edges))
    return GridLoss(spacing, int(points[0]), masses, with_user.mass_outside(window))


def addition_loss(with_user: Mixture, spacing: float, tail: float) -> GridLoss:
    """Returns the PLD for adding the user: log(density without / density with), of outputs drawn without the user.

    The outputs beyond the window, of probability at most `tail` on each side, count as infinite loss.
    """
    window = WITHOUT_USER.window(tail)
    points, edges = _cut_into_cells(with_user, window, spacing)
    # This loss is minus the loss for removal, so the points are negated, and they and the cells come in reverse.
    points = -points[::-1]
    log_drawn = WITHOUT_USER.log_masses(edges)[::-1]
    log_other = with_user.log_masses(edges)[::-1]
    masses = _split_cell_masses(points, spacing, log_drawn, log_other)
    return GridLoss(spacing, int(points[0]), masses, WITHOUT_USER.mass_outside(window))


def _cut_into_cells(with_user: Mixture, window: Floats, spacing: float) -> tuple[Floats, Floats]:
    """Returns the grid points that enclose the window's losses, and the outputs at the edges of the cells between.

    A point is a whole number, and stands for the loss point · spacing.
    """
    lowest, highest = with_user.loss(window) / spacing
    points = np.arange(math.floor(lowest), math.floor(highest) + 2).astype(float)
    crossings = with_user.invert_loss(points[1:-1] * spacing) if len(points) > 2 else np.empty(0)
    edges = np.concatenate([window[:1], np.clip(crossings, *window), window[1:]])
    return points, edges


def _split_cell_masses(points: Floats, spacing: float, log_drawn: Floats, log_other: Floats) -> Floats:
    """Returns the mass at each grid point, after each cell's is split between the points on either side of it.

    `log_drawn` holds the cells' log masses under the distribution that outputs are drawn from, and `log_other` under
    the other one. The split keeps E[exp(-loss)], which is the cell's mass under the other one.
    """
    lower_losses = points[:-1] * spacing
    # How far each cell's own loss is above its lower point.
    with np.errstate(invalid="ignore"):
        excess = log_drawn - log_other - lower_losses + _LOSS_SLACK * (1 + np.abs(lower_losses))
    # A cell too thin to measure gives NaN, and goes wholly to its upper point.
    excess = np.clip(np.nan_to_num(excess, nan=spacing), 0, spacing)
    upper_share = np.expm1(-excess) / np.expm1(-spacing)
    cell_masses = np.exp(log_drawn)
    masses = np.zeros(len(points))
    masses[:-1] += cell_masses * (1 - upper_share)
    masses[1:] += cell_masses * upper_share
    return masses
