"""Composing steps and reading δ(ε), against dp-accounting on the same grid and against plain convolution."""

import functools
import math

import numpy as np
import pytest
from dp_accounting.pld import common
from dp_accounting.pld.pld_pmf import DensePLDPmf

from accounting.composition import _compose_copies, _compose_two
from accounting.discretization import GridLoss, addition_loss, removal_loss
from accounting.grid import composed_range, count_composed_points
from accounting.mixture import binomial_mixture
from accounting.precision import rounding_allowance

TRUNCATION = 1e-12
EPSILONS = np.array([0, 0.01, 0.013, 0.5, 2, 6, 700])


def as_pmf(loss):
    return DensePLDPmf(loss.spacing, loss.first_point, loss.masses, loss.infinite_mass, True)


def one_step(direction, group_size=3, rate=0.05, noise=1.5):
    return direction(binomial_mixture(group_size, rate, noise, 1e-10)[0], 0.01, 1e-10)


@pytest.mark.parametrize("float_type", [np.float64, np.longdouble])
@pytest.mark.parametrize("direction", [removal_loss, addition_loss])
@pytest.mark.parametrize(
    ("group_size", "rate", "noise", "steps"), [(1, 0.5, 1.0, 1), (1, 0.007, 0.4, 40), (8, 0.01, 3.0, 5000)]
)
def test_it_agrees_with_dp_accounting_far_inside_the_allowance(float_type, direction, group_size, rate, noise, steps):
    step = one_step(direction, group_size, rate, noise)
    step = step._replace(masses=step.masses.astype(float_type))
    assert composed_range(step.masses, steps, TRUNCATION) == common.compute_self_convolve_bounds(
        step.masses, steps, TRUNCATION
    )
    ours, theirs = _compose_copies(step, steps, TRUNCATION), as_pmf(step).self_compose(steps, TRUNCATION)
    assert ours.masses.dtype == float_type
    assert len(ours.masses) == theirs.size <= count_composed_points(step.masses, steps, TRUNCATION)
    for epsilon in [-1.0, *EPSILONS, math.inf]:
        error = abs(ours.delta_at(epsilon) - theirs.get_delta_for_epsilon(epsilon))
        assert error < rounding_allowance([steps], float_type) / 100


@pytest.mark.parametrize("direction", [removal_loss, addition_loss])
def test_cutting_the_tails_raises_delta_and_by_at_most_twice_the_truncation(direction):
    step, steps, truncation = one_step(direction), 20, 1e-4
    masses = functools.reduce(np.convolve, [step.masses] * steps)
    exact = GridLoss(step.spacing, steps * step.first_point, masses, 1 - (1 - step.infinite_mass) ** steps)
    lowest, highest = composed_range(step.masses, steps, truncation)
    assert 0 < masses[:lowest].sum() + masses[highest + 1 :].sum() <= truncation
    cut = _compose_copies(step, steps, truncation)
    for epsilon in EPSILONS:
        assert exact.delta_at(epsilon) < cut.delta_at(epsilon) <= exact.delta_at(epsilon) + 2 * truncation


def test_two_different_losses_compose_and_are_read_as_in_dp_accounting():
    first, second = one_step(removal_loss), one_step(addition_loss, rate=0.5)
    ours, expected = _compose_two(first, second), as_pmf(first).compose(as_pmf(second)).get_delta_for_epsilon(EPSILONS)
    np.testing.assert_allclose(ours.deltas_at(EPSILONS), expected, rtol=1e-12)
    np.testing.assert_allclose([ours.delta_at(epsilon) for epsilon in EPSILONS], expected, rtol=1e-12)
