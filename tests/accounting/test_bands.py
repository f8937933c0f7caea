import json

import dp_accounting
import numpy as np
import pytest
from scipy import linalg

import accounting
from accounting import AccountingError, Mechanism
from accounting.bands import noise_in_totals
from usertune.cli import main

USERS, DELTA = 8711, 4.63367e-5
# JAX Privacy's optimiser gives the same coefficients.
REFERENCES = [
    (64, 40, 8, 0.38599, [1]),
    (64, 40, 8, 0.43206, [0.736268, 0.464067, 0.377479, 0.316324]),
    (256, 200, 4, 1.49056, [0.595435, 0.395151, 0.342372, 0.312477, 0.290342, 0.271180, 0.252265, 0.230169]),
]


@pytest.mark.parametrize(("cohort", "steps", "epsilon", "noise", "coefficients"), REFERENCES)
def test_the_reference_values(cohort, steps, epsilon, noise, coefficients):
    bands = len(coefficients)
    settings = {"method": "uls", "rate": cohort / USERS, "steps": steps, "delta": DELTA, "bands": bands}
    assert accounting.calibrate(epsilon=epsilon, **settings) == pytest.approx(noise, rel=1e-3)
    assert accounting.best_coefficients(bands, steps) == pytest.approx(coefficients, abs=2e-6)


def test_plain_noises_multiplier_would_cost_far_more_with_bands():
    settings = {"method": "uls", "rate": 256 / USERS, "steps": 200, "delta": DELTA, "noise_multiplier": 0.8055}
    assert accounting.epsilon(**settings) == pytest.approx(4, abs=0.01)
    assert accounting.epsilon(**settings, bands=8) == pytest.approx(11.2, abs=0.05)


def test_a_last_round_that_is_not_full_counts_whole():
    event = dp_accounting.PoissonSampledDpEvent(0.04, dp_accounting.GaussianDpEvent(0.9))
    expected = dp_accounting.pld.PLDAccountant().compose(event, 11).get_epsilon(1e-6)
    settings = {"method": "uls", "rate": 0.01, "noise_multiplier": 0.9, "bands": 4}
    assert accounting.epsilon(steps=41, delta=1e-6, **settings) == pytest.approx(expected, abs=0.003)
    assert accounting.steps(epsilon=expected + 0.004, delta=1e-6, **settings) == 44
    assert accounting.delta(steps=41, epsilon=expected, **settings) == pytest.approx(1e-6, rel=0.05)


def test_els_with_bands_costs_what_its_turns_do():
    common = {"method": "els", "group_size": 3, "noise_multiplier": 2, "delta": 1e-6}
    banded = accounting.epsilon(rate=0.02, steps=20, bands=2, **common)
    assert banded == accounting.epsilon(rate=0.04, steps=10, **common)


@pytest.mark.parametrize(("bands", "steps"), [(2, 2), (3, 10), (8, 50)])
def test_the_error_that_is_minimised_is_that_of_the_dense_matrices(bands, steps):
    coefficients = accounting.best_coefficients(bands, steps)
    strategy = linalg.toeplitz(np.pad(coefficients, (0, steps - bands)), np.zeros(steps))
    in_totals = np.tril(np.ones((steps, steps))) @ np.linalg.inv(strategy)
    assert noise_in_totals(coefficients, steps) == pytest.approx((in_totals**2).sum() / steps)
    assert noise_in_totals(coefficients, steps) < noise_in_totals([1.0], steps)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"band_coefficients": (0.8, 0.7)}, "norm of 1"),
        ({"band_coefficients": (0.0, 1.0)}, "first value above 0"),
        ({"band_coefficients": (float("nan"), 1.0)}, "norm of 1"),
        ({"rate": 0.6}, "give at most 1"),
        ({"steps": 1}, "more than the 1 steps"),
        ({"noise_schedule": (2, 1)}, "do not go together"),
    ],
)
def test_bands_that_the_guarantee_does_not_cover_are_refused(changes, message):
    settings = {"method": "uls", "rate": 0.1, "divisor": 1, "group_size": 1, "noise_multiplier": 1, "steps": 4}
    with pytest.raises(AccountingError, match=message):
        Mechanism(**settings | {"band_coefficients": (0.8, 0.6)} | changes)


def test_the_commands_take_bands(capsys):
    common = ["--method", "uls", "--rate", str(64 / USERS), "--steps", "40", "--delta", str(DELTA), "--bands", "4"]
    assert main(["calibrate", *common, "--epsilon", "8", "--json"]) == 0
    noise = json.loads(capsys.readouterr().out)["noise_multiplier"]
    assert main(["epsilon", *common, "--noise", str(noise), "--compare", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert noise == pytest.approx(0.43206, rel=1e-3) and 7.99 < result["epsilon"] <= 8 < result["renyi_epsilon"]
    assert main(["epsilon", *common[:-1], "0", "--noise", "1"]) == 2
