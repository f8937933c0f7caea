"""The planner's choice of sizes, and the cost of its queries."""

import math

import pytest

import accounting
from accounting import Query, epsilon_of, epsilon_of_queries
from accounting.planner import Budget, Facts, choose_els, choose_uls

SIZES = [2**power for power in range(8)]


def facts(users, power):
    return Facts(users, 8, 6 * users, {size: size**-power for size in SIZES})


@pytest.mark.parametrize("power", [0, 0.25, 0.5])
def test_estimate_and_double_follows_its_definition(power):
    def noise(cohort):
        return accounting.calibrate(method="uls", rate=cohort / 4000, steps=100, epsilon=0.5, delta=1e-6)

    group, cohort = 1, 32
    while group * cohort < 1024:
        if 2**-power < noise(2 * cohort) / (2 * noise(cohort)):
            group *= 2
        else:
            cohort *= 2
    choice = choose_uls(facts(4000, power), Budget(0.5, 1e-6, 100, 1024))
    assert (choice.group_size, choice.size, choice.noise_multiplier) == (group, cohort, noise(cohort))
    assert (group > 1) == (power > 0)


@pytest.mark.parametrize(("users", "gradients"), [(5, 64), (50, 1000), (4000, 3), (4000, 100)])
def test_a_choice_stays_within_the_population_the_compute_and_epsilon(users, gradients):
    budget = Budget(2, 1e-5, 10, gradients)
    uls, els = choose_uls(facts(users, 0.5), budget), choose_els(facts(users, 0.5), budget)
    assert gradients / 2 < uls.group_size * uls.size <= gradients
    assert els.size == min(gradients, 6 * users)
    for choice in (uls, els):
        rate, sigma = choice.size / choice.population, choice.noise_multiplier
        assert 1.99 < epsilon_of(accounting.Mechanism(choice.method, rate, 1, choice.group_size, sigma, 10), 1e-5) <= 2


@pytest.mark.parametrize(("cost", "rate"), [(0.4, 1), (0.05, 0.01), (3, 1e-6), (500, 0.1)])
def test_a_query_costs_what_was_set_aside_and_no_more(cost, rate):
    query = Query.with_cost("norms", cost, rate)
    assert cost * (1 - 1e-8) < epsilon_of_queries([query]) <= cost
    assert math.log(1 - rate + rate * math.exp(query.epsilon)) <= epsilon_of_queries([query])
