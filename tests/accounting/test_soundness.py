"""ε against the true value, where that is known: closed forms and direct integration."""

import math

import numpy as np
import pytest
from dp_accounting.pld.pld_pmf import DensePLDPmf
from scipy import integrate, optimize, special, stats

from accounting import Mechanism, composed_epsilon, composed_pld, epsilon
from accounting.discretization import addition_loss, removal_loss
from accounting.mixture import binomial_mixture
from accounting.precision import rounding_allowance

needs_extended_precision = pytest.mark.skipif(
    np.finfo(np.longdouble).eps == np.finfo(float).eps, reason="needs extended precision"
)


def gaussian_delta(shift, eps):
    """Exact δ(ε) between N(shift, 1) and N(0, 1) (Balle and Wang 2018)."""
    return special.ndtr(shift / 2 - eps / shift) - math.exp(eps + special.log_ndtr(-shift / 2 - eps / shift))


def gaussian_epsilon(shift, delta):
    return optimize.brentq(lambda eps: gaussian_delta(shift, eps) - delta, 0, shift**2 + 10 * shift, xtol=1e-13)


def integrated_delta(group_size, rate, noise, eps, *, removal):
    """One step's δ(ε) by the trapezoid rule on the two densities."""
    x = np.linspace(-12 * noise, group_size + 12 * noise, 200_001)
    without = stats.norm.pdf(x, 0, noise)
    with_user = sum(
        math.comb(group_size, k) * rate**k * (1 - rate) ** (group_size - k) * stats.norm.pdf(x, k, noise)
        for k in range(group_size + 1)
    )
    drawn, other = (with_user, without) if removal else (without, with_user)
    return integrate.trapezoid(np.maximum(drawn - math.exp(eps) * other, 0), x)


def as_pmf(loss, spacing, float_type=np.float64):
    return DensePLDPmf(spacing, loss.first_point, loss.masses.astype(float_type), loss.infinite_mass, True)


@pytest.mark.parametrize(
    ("group_size", "steps", "noise", "delta"),
    [
        (1, 1, 1.0, 1e-5),
        (1, 1, 0.5, 0.3),
        (3, 100, 40.0, 1e-6),
        (1024, 50, 5000.0, 1e-6),
        (1, 10**6, 500.0, 1e-6),
        (1, 2000, 30.0, 1e-11),
        (1, 10, 220.0, 1e-6),  # ε near 0.05
        (1, 10, 0.31, 1e-6),  # ε near 100
        (1, 1, 0.0285, 1e-5),  # ε near 760, where exp(-ε) underflows
        (1, 1, 0.0292, 1e-5),  # ε near 730, where exp(-ε) is subnormal
        (2, 30, 1e-3, 1e-6),
        pytest.param(1, 10**6, 103.0, 1e-8, marks=pytest.mark.slow),
    ],
)
def test_rate_one_is_just_above_the_gaussian_closed_form(group_size, steps, noise, delta):
    exact = gaussian_epsilon(group_size * math.sqrt(steps) / noise, delta)
    found = epsilon(method="els", rate=1, group_size=group_size, steps=steps, noise_multiplier=noise, delta=delta)
    assert exact <= found <= 1.005 * exact


def test_several_gaussians_compose_to_the_closed_form():
    mechanisms = [Mechanism("uls", 1, 1, 7, 20.0, 100), Mechanism("els", 1, 1, 3, 5.0, 4)]
    shift = math.sqrt(100 / 20**2 + 4 * 3**2 / 5**2)
    exact = gaussian_epsilon(shift, 1e-6)
    assert exact <= composed_epsilon(mechanisms, 1e-6) <= 1.005 * exact
    pld = composed_pld(mechanisms, 1e-6)
    for eps in np.linspace(0, 15, 31):
        assert pld.get_delta_for_epsilon(eps) >= gaussian_delta(shift, eps)


@pytest.mark.parametrize(
    ("group_size", "rate", "noise", "delta"),
    [
        (1, 0.1, 1.0, 1e-5),
        (4, 0.05, 0.8, 1e-6),
        (8, 0.5, 3.0, 1e-9),
        (16, 0.9, 8.0, 1e-3),
        (2, 2e-4, 0.3, 1e-4),
    ],
)
def test_one_step_is_just_above_direct_integration(group_size, rate, noise, delta):
    def true_delta(eps):
        return max(integrated_delta(group_size, rate, noise, eps, removal=r) for r in (True, False))

    found = epsilon(method="els", rate=rate, group_size=group_size, steps=1, noise_multiplier=noise, delta=delta)
    assert true_delta(found) <= delta < true_delta(found / 1.005)


@pytest.mark.parametrize("direction", [removal_loss, addition_loss])
@pytest.mark.parametrize(("group_size", "rate", "noise"), [(1, 0.6, 1.0), (5, 0.3, 1.5)])
def test_each_direction_touches_the_true_curve_on_the_grid_and_is_above_between(direction, group_size, rate, noise):
    spacing = 0.25
    mixture, _ = binomial_mixture(group_size, rate, noise, 1e-20)
    pmf = as_pmf(direction(mixture, spacing, 1e-20), spacing)

    def true_delta(eps):
        return integrated_delta(group_size, rate, noise, eps, removal=direction is removal_loss)

    for eps in (-0.5, 0.0, 0.25, 0.5):
        assert pmf.get_delta_for_epsilon(eps) == pytest.approx(true_delta(eps), rel=1e-6)
        assert pmf.get_delta_for_epsilon(eps + spacing / 2) > true_delta(eps + spacing / 2)


def test_the_composed_pld_holds_the_addition_direction():
    # Removal decides δ at positive ε here. At negative ε addition does, which shows that it is counted.
    addition, removal = (integrated_delta(3, 0.2, 1.0, -1.0, removal=r) for r in (False, True))
    assert addition > 1.01 * removal
    pld = composed_pld([Mechanism("els", 0.2, 1, 3, 1.0, 1)], 1e-6)
    assert pld.get_delta_for_epsilon(-1.0) == pytest.approx(addition, rel=1e-4)


@pytest.mark.parametrize("direction", [removal_loss, addition_loss])
def test_what_is_cut_off_is_counted_as_infinite_loss(direction):
    mixture, dropped = binomial_mixture(20, 0.3, 2.0, tail=0.01)
    kept_counts = np.round(mixture.means * 2.0)
    assert 0 < dropped <= 0.01
    assert dropped + stats.binom.pmf(kept_counts, 20, 0.3).sum() == pytest.approx(1, abs=1e-12)
    loss = direction(mixture, 0.1, tail=0.01)
    assert 1e-4 < loss.infinite_mass <= 0.02 + 1e-12
    assert loss.masses.min() >= 0
    assert loss.masses.sum() + loss.infinite_mass == pytest.approx(1, abs=1e-12)


def test_the_rounding_allowance_is_charged_to_delta():
    pld = composed_pld([Mechanism("uls", 0.01, 1, 1, 2.0, 2000)], 1e-6)
    assert pld.get_delta_for_epsilon(math.inf) >= rounding_allowance([2000], np.float64)


@needs_extended_precision
@pytest.mark.parametrize(("rate", "noise", "steps"), [(0.01, 1.0, 2000), (1e-4, 0.7, 50_000), (1.0, 3.0, 5)])
def test_float64_rounding_is_far_inside_its_allowance(rate, noise, steps):
    loss = removal_loss(binomial_mixture(1, rate, noise, 1e-20)[0], 1e-3, 1e-20)
    fast, precise = (as_pmf(loss, 1e-3, kind).self_compose(steps) for kind in (np.float64, np.longdouble))
    error = max(abs(fast.get_delta_for_epsilon(e) - precise.get_delta_for_epsilon(e)) for e in range(6))
    # Above 0, or the library would have dropped the extended precision that small δ relies on.
    assert 0 < error < rounding_allowance([steps], np.float64) / 100


@needs_extended_precision
def test_a_small_delta_is_composed_in_extended_precision():
    # So far out in the tail, float64's rounding error would exceed the true δ.
    pld = composed_pld([Mechanism("uls", 1, 1, 1, 30.0, 2000)], 1e-11)
    for eps in (12.4, 13.0, 14.0):
        finite_part = pld.get_delta_for_epsilon(eps) - pld.get_delta_for_epsilon(math.inf)
        assert finite_part == pytest.approx(gaussian_delta(math.sqrt(2000) / 30, eps), abs=1e-16)


def test_a_count_too_rare_to_model_is_charged_to_delta():
    rare, never = (composed_pld([Mechanism("uls", rate, 1, 1, 0.01, 10)], 0.1) for rate in (4e-8, 1e-300))
    charged = rare.get_delta_for_epsilon(math.inf) - never.get_delta_for_epsilon(math.inf)
    assert charged == pytest.approx(10 * 4e-8, rel=1e-3)
