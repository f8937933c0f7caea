"""The risk, against reference values, closed forms and dp-accounting."""

import math

import numpy as np
import pytest
from dp_accounting.pld import privacy_loss_distribution
from scipy.stats import norm

from accounting import Mechanism, SamplingMethod, epsilon_of
from accounting.risk import curve_of, curve_of_point, larger_of_curves, sum_of_curves


def uls(rate, noise, steps):
    return Mechanism(SamplingMethod.ULS, rate, 1, 1, noise, steps)


def gaussian_detection(mu, false_accusations):
    return norm.cdf(norm.ppf(false_accusations) + mu)


@pytest.mark.parametrize(
    ("users", "mechanism", "percents"),
    [
        (8711, uls(64 / 8711, 0.38599, 40), [2.29, 6.45, 20.7]),
        (3572, uls(128 / 3572, 0.72143, 80), [1.44, 6.57, 28.5]),
    ],
)
def test_the_risk_matches_the_reference_values(users, mechanism, percents):
    risk = curve_of([mechanism], users**-1.1).risk()
    assert list(risk) == ["0.001", "0.01", "0.1"]
    assert [float(f"{100 * share:.3g}") for share in risk.values()] == percents


@pytest.mark.parametrize("mu", [0.1, 0.5, 1, 2])
def test_for_one_gaussian_it_is_just_above_what_the_best_test_detects(mu):
    curve = curve_of([uls(1, 1 / mu, 1)], 1e-6)
    for rate in (1e-4, 0.001, 0.01, 0.1):
        best = gaussian_detection(mu, rate)
        assert best <= curve.detection(rate) <= best * 1.005 + 1e-6


@pytest.mark.parametrize("seed", range(4))
def test_it_agrees_with_dp_accounting(seed):
    rng = np.random.default_rng(seed)
    rate, noise, steps = 10 ** rng.uniform(-2.5, -0.7), rng.uniform(0.6, 2), int(rng.integers(5, 200))
    pld = privacy_loss_distribution.from_gaussian_mechanism(
        noise, sampling_prob=rate, value_discretization_interval=1e-3
    ).self_compose(steps)
    grid = np.arange(0, 10, 0.02)
    deltas = pld.get_delta_for_epsilon(grid)
    for key, share in curve_of([uls(rate, noise, steps)], 1e-6).risk().items():
        assert share == pytest.approx((np.exp(grid) * float(key) + deltas).min(), rel=5e-3)


def test_it_is_never_above_what_epsilon_alone_allows():
    mechanism = uls(0.05, 1.0, 100)
    alone = curve_of_point(epsilon_of(mechanism, 1e-5), 1e-5).risk()
    assert all(share < alone[key] for key, share in curve_of([mechanism], 1e-5).risk().items())
    assert curve_of_point(4, 1e-4).detection(0.01) == pytest.approx(math.exp(4) * 0.01 + 1e-4)
    assert curve_of_point(8, 1e-4).detection(0.01) == curve_of_point(1e6, 0).detection(0.01) == 1


def test_a_shift_multiplies_the_false_accusations():
    curve = curve_of([uls(1, 1, 1)], 1e-6)
    assert curve.shifted(0.8, 1e-3).detection(0.01) == pytest.approx(curve.detection(0.01 * math.exp(0.8)) + 1e-3)


def test_curves_that_add_cost_more_than_the_same_runs_fixed_together():
    first, second = uls(1, 2, 1), uls(0.1, 1, 20)
    curves = [curve_of([first], 1e-6), curve_of([second], 1e-6)]
    added = sum_of_curves(curves)
    pairs = [(a, b) for a in range(0, 200, 1) for b in range(0, 200, 1)]
    by_hand = min(math.exp(0.02 * (a + b)) * 0.01 + curves[0].deltas[a] + curves[1].deltas[b] for a, b in pairs)
    assert added.detection(0.01) == pytest.approx(by_hand)
    assert added.detection(0.01) > curve_of([first, second], 1e-6).detection(0.01)
    assert sum_of_curves(curves[:1]).risk() == curves[0].risk()


def test_runs_that_were_fixed_together_compose_as_gaussians_do():
    joint = curve_of([uls(1, 2, 1)] * 4, 1e-6).detection(0.01)
    assert gaussian_detection(1, 0.01) <= joint <= 1.005 * gaussian_detection(1, 0.01)


def test_uses_that_fall_on_different_users_cost_the_larger_at_each_rate():
    curves = [curve_of([uls(1, 1.3, 1)], 1e-6), curve_of([uls(0.01, 0.4, 40)], 1e-6)]
    larger = larger_of_curves(curves)
    for rate in (0.001, 0.01, 0.1):
        assert max(curve.detection(rate) for curve in curves) <= larger.detection(rate)
        assert larger.detection(rate) < sum_of_curves(curves).detection(rate)
