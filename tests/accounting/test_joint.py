"""The ε of several separate runs together."""

import dp_accounting
import pytest

from accounting import Mechanism, epsilon_of, joint_epsilon


def test_it_is_just_above_dp_accountings_figure_for_the_same_runs():
    runs = [Mechanism("uls", 0.05, 1, 4, 1.2, 30)] * 3 + [Mechanism("uls", 0.1, 1, 1, 2.0, 20, noise_schedule=(1, 2))]
    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-3)
    for rate, noise, steps in ((0.05, 1.2, 90), (0.1, 2.0, 10), (0.1, 4.0, 10)):
        accountant.compose(dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(noise)), steps)
    assert joint_epsilon(runs, 1e-5) == pytest.approx(accountant.get_epsilon(1e-5), rel=0.002)
    assert joint_epsilon(runs, 1e-5) < sum(epsilon_of(run, 1e-5) for run in runs) / 1.5


def test_one_run_costs_what_it_costs_alone_and_two_more_than_one_twice_as_long():
    run = Mechanism("els", 0.02, 1, 4, 2.0, 50)
    assert joint_epsilon([run], 1e-6) == epsilon_of(run, 1e-6)
    assert joint_epsilon([run, run], 1e-6) > epsilon_of(Mechanism("els", 0.02, 1, 4, 2.0, 100), 1e-6)
