"""δ for an ε, the steps that a budget allows, and the two looser bounds."""

import math

import dp_accounting
import numpy as np
import pytest
from scipy import stats

import accounting
from accounting import AccountingError, Mechanism, epsilon_of, generic_epsilon, renyi_epsilon


def gaussian_delta(epsilon, shift):
    return stats.norm.cdf(shift / 2 - epsilon / shift) - math.exp(epsilon) * stats.norm.cdf(
        -shift / 2 - epsilon / shift
    )


@pytest.mark.parametrize("epsilon", [0.1, 2, 5, 7.5])
def test_delta_is_just_above_the_closed_form(epsilon):
    found = accounting.delta(method="els", rate=1, group_size=3, steps=4, noise_multiplier=5, epsilon=epsilon)
    assert 1 <= found / gaussian_delta(epsilon, 3 * 2 / 5) <= 1.02


def test_a_delta_too_small_to_resolve_is_still_bounded():
    assert 0 < accounting.delta(method="uls", rate=1, steps=1, noise_multiplier=5, epsilon=50) < 1e-12


@pytest.mark.parametrize("seed", range(4))
def test_delta_and_steps_invert_epsilon(seed):
    rng = np.random.default_rng(seed)
    steps, delta = int(10 ** rng.uniform(0.5, 3)), 10 ** rng.uniform(-9, -4)
    run = {
        "method": "els",
        "rate": rng.uniform(0.01, 0.1),
        "group_size": seed + 1,
        "noise_multiplier": rng.uniform(1, 4),
    }
    epsilon = accounting.epsilon(**run, steps=steps, delta=delta)
    assert accounting.delta(**run, steps=steps, epsilon=epsilon) == pytest.approx(delta, rel=0.02)
    assert accounting.steps(**run, epsilon=epsilon, delta=delta) == steps
    assert accounting.steps(**run, epsilon=epsilon * (1 - 1e-6), delta=delta) == steps - 1


def test_a_budget_may_allow_no_step_or_all_that_can_be_accounted():
    assert accounting.steps(method="uls", rate=1, noise_multiplier=0.5, epsilon=0.1, delta=1e-6) == 0
    run = {"method": "uls", "rate": 0.01, "noise_multiplier": 20, "delta": 1e-12}
    most = accounting.steps(**run, epsilon=50)
    with pytest.raises(AccountingError, match="too small"):
        accounting.epsilon(**run, steps=most + 2)


@pytest.mark.parametrize(("rate", "noise", "steps"), [(0.01, 1, 2000), (0.2, 3, 50), (1, 4, 3), (0.001, 0.7, 100)])
def test_the_renyi_bound_agrees_with_dp_accountings(rate, noise, steps):
    event = dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(noise))
    expected = dp_accounting.rdp.RdpAccountant().compose(event, steps).get_epsilon(1e-6)
    assert renyi_epsilon(Mechanism("uls", rate, 1, 1, noise, steps), 1e-6) == pytest.approx(expected, rel=0.03)


def test_at_rate_one_a_group_is_one_gaussian_to_the_renyi_bound():
    group, alone = Mechanism("els", 1, 1, 8, 16, 5), Mechanism("uls", 1, 1, 1, 2, 5)
    assert renyi_epsilon(group, 1e-6) == pytest.approx(renyi_epsilon(alone, 1e-6), rel=1e-6)


def test_the_generic_bound_is_the_group_formula_on_the_example_level_curve():
    each = generic_epsilon(Mechanism("els", 1, 1, 3, 5, 1), 1e-6) / 3
    assert 3 * math.exp(2 * each) * gaussian_delta(each, 1 / 5) <= 1e-6
    assert 3 * math.exp(2 * 0.98 * each) * gaussian_delta(0.98 * each, 1 / 5) > 1e-6


@pytest.mark.parametrize("group_size", [2, 4, 16])
def test_both_bounds_are_looser_than_the_tight_one(group_size):
    mechanism = Mechanism("els", 0.01, 1, group_size, 2, 500)
    assert epsilon_of(mechanism, 1e-6) < min(renyi_epsilon(mechanism, 1e-6), generic_epsilon(mechanism, 1e-6))
    assert generic_epsilon(mechanism, 1e-6) < math.inf
