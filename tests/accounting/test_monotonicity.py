"""More exposure never gives a smaller ε."""

import numpy as np
import pytest

from accounting import Mechanism, composed_epsilon, epsilon, epsilon_of

MORE_EXPOSED = {
    "rate": lambda rate: rate * 1.02,
    "group_size": lambda size: size + 1,
    "steps": lambda steps: steps + 1 + steps // 50,
    "noise_multiplier": lambda noise: noise / 1.002,
    "delta": lambda delta: delta / 1.2,
}


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("argument", MORE_EXPOSED)
def test_epsilon_rises_with_each_argument(argument, seed):
    random = np.random.default_rng(seed)
    settings = {
        "method": "els",
        "rate": 10 ** random.uniform(-3, -0.1),
        "group_size": int(2 ** random.uniform(0, 6)),
        "steps": int(10 ** random.uniform(0, 3.3)),
        "noise_multiplier": 10 ** random.uniform(-0.3, 1),
        "delta": 10 ** random.uniform(-10, -4),
    }
    changed = {**settings, argument: MORE_EXPOSED[argument](settings[argument])}
    assert epsilon(**changed) > epsilon(**settings)


def test_epsilon_does_not_drop_where_the_float_type_changes():
    # At this δ, float64 is allowed up to 125 steps.
    found = [epsilon_of(Mechanism("uls", 0.001, 1, 1, 0.8, steps), 1e-8) for steps in range(123, 129)]
    assert np.all(np.diff(found) > 0)


def test_a_run_costs_the_same_in_two_parts_and_more_than_either():
    first, second, whole = (Mechanism("els", 0.02, 1, 4, 2.0, steps) for steps in (100, 200, 300))
    both = composed_epsilon([first, second], 1e-6)
    assert both == pytest.approx(epsilon_of(whole, 1e-6), rel=1e-4)
    assert epsilon_of(second, 1e-6) < both < epsilon_of(first, 1e-6) + epsilon_of(second, 1e-6)
